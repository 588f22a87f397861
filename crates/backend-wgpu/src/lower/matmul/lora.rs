//! Fuses LoRA ops into a GEMV, so that adapters add no dispatch to a decoded layer. `lora/fused.wgsl` says how.

use weftline_kernels::fusion::Matmul;
use weftline_shaders::kernels::LoraClear;
use weftline_shaders::parts::{FusedLora, FusedLoraLayer};

use super::MatmulFusion;
use super::segments::DispatchWeights;
use super::tiled::TiledMatmul;
use crate::lower::lora::SUPPORTS_LORA;
use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;

/// The most tokens of a step whose GEMVs fuse LoRA.
const MAX_TOKENS: u32 = 8;
/// The most low-rank values that a GEMV makes, over all its tokens and layers.
const MAILBOXES: u32 = 1024;
/// A GEMV has up to eight bindings of its own, and three more with LoRA.
const BINDINGS: u32 = 11;

/// The sum of the ranks of the LoRA ops that are fused into `matmuls`.
fn total_rank(matmuls: &[Matmul]) -> u32 {
    matmuls.iter().filter_map(|matmul| matmul.lora).map(|lora| lora.weights.rank).sum()
}

/// The workgroup memory that LoRA takes in a GEMV.
pub fn workgroup_bytes(ranks: u32, threads: u32, tokens: u32) -> u32 {
    if ranks == 0 { 0 } else { 4 * (threads + 16 + tokens * ranks) }
}

impl Lowering<'_> {
    /// Whether the kernel of `matmuls`, which share an input, can run their LoRA ops.
    pub(super) fn can_fuse_lora(&self, matmuls: &[Matmul]) -> bool {
        let tokens = self.tokens(matmuls[0].x);
        let is_gemv = self.choose_matmul_rule(matmuls, None).is_ok_and(|rule| rule.kernel.is_matvec());
        // A matrix in several shards would be shrunk once for each.
        let is_whole = matmuls.iter().all(|matmul| self.placement.shards(matmul.weight).len() == 1);
        SUPPORTS_LORA
            && is_gemv
            && is_whole
            && tokens <= MAX_TOKENS
            && tokens * total_rank(matmuls) <= MAILBOXES
            && self.target.device.bindings >= BINDINGS
    }

    /// The LoRA ops of the next dispatch, which multiplies `weights`, if there are any.
    pub(super) fn fused_lora(&self, fusion: &MatmulFusion, weights: &DispatchWeights) -> Option<FusedLora> {
        if !SUPPORTS_LORA || total_rank(&fusion.matmuls) == 0 {
            return None;
        }
        let buffer = self.lora_buffer(fusion.matmuls[0].x);
        let mut layers = Vec::new();
        let mut ranks = 0;
        for (weight_segment, segment) in weights.segments.iter().zip(0..) {
            let up = weight_segment.up.map(|_| fusion.matmuls[1]);
            let mut first_output = 0;
            for part in &weight_segment.parts {
                for (matmul, matrix) in [part.matmul].into_iter().chain(up).zip(0..) {
                    let Some(lora) = matmul.lora else { continue };
                    layers.push(FusedLoraLayer {
                        matrices: buffer.matrices(lora.weights),
                        first_rank: ranks,
                        segment,
                        matrix,
                        first_output,
                        outputs: part.outputs,
                    });
                    ranks += lora.weights.rank;
                }
                first_output += part.outputs;
            }
        }
        (ranks > 0).then_some(FusedLora { layers, ranks, mailboxes: MAILBOXES, half: self.lora_gemvs % 2 })
    }

    /// Binds the buffers of the LoRA ops of `tiled`. Before the first such GEMV, this emits a dispatch that clears
    /// the mailboxes.
    pub(super) fn bind_fused_lora(&mut self, dispatch: Dispatch, tiled: &TiledMatmul) -> Dispatch {
        if !SUPPORTS_LORA || tiled.lora.is_none() {
            return dispatch;
        }
        let mailboxes = self.sized(Resource::LoraMailboxes, MAILBOXES, 2);
        if self.lora_gemvs == 0 {
            let threads = self.target.device.usual_threads();
            let clear = Dispatch::new(LoraClear { threads }, [MAILBOXES / threads, 1, 1]);
            self.dispatches.push(clear.writes("lora_mailboxes", mailboxes));
        }
        self.lora_gemvs += 1;
        self.bind_lora(dispatch, tiled.fusion.matmuls[0].x).writes("lora_mailboxes", mailboxes)
    }
}
