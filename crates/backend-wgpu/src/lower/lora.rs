//! Binds the matrices of LoRA adapters, and lowers each LoRA op that no GEMV has fused to two dispatches.

use weftline_kernels::{Error, Lora, Op, Result, Value};
use weftline_shaders::kernels::{LoraExpand, LoraShrink};
use weftline_shaders::parts::LoraMatrices;

use super::{Dispatch, Lowering};
use crate::resource::Resource;
use crate::weights::{Constant, Constants};

/// The npm package takes no adapters, so a browser's build leaves out the code that lowers them.
pub const SUPPORTS_LORA: bool = !cfg!(target_arch = "wasm32");
/// From this many tokens on, a workgroup that shrinks takes several.
const MANY_TOKENS: u32 = 64;

/// The matrices of all LoRA ops with one input. They share a buffer, whether or not a kernel fuses those ops.
pub struct LoraBuffer {
    constants: Constants,
    layers: Vec<(Lora, LoraMatrices)>,
}

impl LoraBuffer {
    /// Where the matrices of `lora` lie in the buffer.
    pub fn matrices(&self, lora: Lora) -> LoraMatrices {
        self.layers.iter().find(|(known, _)| *known == lora).expect("the op reads the buffer's input").1
    }
}

impl Lowering<'_> {
    /// The buffer for the LoRA ops whose input is `input`.
    pub(super) fn lora_buffer(&self, input: Value) -> LoraBuffer {
        let mut constants = Constants::default();
        let mut layers = Vec::new();
        for &reader in &self.readers[input.index()] {
            if let Op::Lora { x, lora, .. } = *self.plan.op(reader)
                && x == input
            {
                let a = constants.add(self.program, Constant::RowsInPlanes(lora.a));
                let b = constants.add(self.program, Constant::Floats(lora.b));
                layers.push((
                    lora,
                    LoraMatrices { adapters: lora.adapters(self.program), rank: lora.rank, a, b },
                ));
            }
        }
        LoraBuffer { constants, layers }
    }

    /// Refuses adapters in a browser, and those whose matrices for one input exceed a binding.
    pub(super) fn check_lora(&self, ops: &[Value]) -> Result<()> {
        let limit = self.target.device.binding;
        for &value in ops {
            let Op::Lora { x, lora, .. } = *self.plan.op(value) else { continue };
            if !SUPPORTS_LORA {
                return Err(Error::Unsupported("LoRA adapters do not run on WebGPU".into()));
            }
            let bytes = self.lora_buffer(x).constants.bytes(self.program);
            if bytes > limit {
                return Err(Error::Unsupported(format!(
                    "the LoRA adapters of `{}` need {bytes} bytes in one piece, but this GPU binds at most {limit}",
                    self.program[lora.a].name
                )));
            }
        }
        Ok(())
    }

    /// Binds the matrices for `input`, and the adapter of each of its rows.
    pub(super) fn bind_lora(&mut self, dispatch: Dispatch, input: Value) -> Dispatch {
        let weights = self.constants(self.lora_buffer(input).constants);
        dispatch
            .reads("lora_weights", weights)
            .reads("lora_adapters", Resource::LoraAdapters(self.plan.rows(input)))
    }

    /// Lowers the LoRA op that makes `value`.
    pub(super) fn lora(&mut self, value: Value, x: Value, base: Value, lora: Lora) {
        let matrices = self.lora_buffer(x).matrices(lora);
        let threads = self.target.device.usual_threads();
        let rows = self.tokens(value);
        let columns = self.plan.width(x);
        let width = self.plan.width(value);
        let low_rank = self.temporary(lora.rank, rows);

        let tokens = if rows >= MANY_TOKENS { 4 } else { 1 };
        let mut shrink = Dispatch::new(
            LoraShrink { matrices, columns, threads, tokens },
            [rows / tokens, lora.rank / 4, 1],
        )
        .labelled(format!("lora_shrink {columns}x{}", lora.rank))
        .reads("x", self.buffer_of(x))
        .writes("low_rank", low_rank);
        shrink.flops = 2 * u64::from(rows * lora.rank) * u64::from(columns);

        let tokens = rows.min(8);
        let grid = [width.div_ceil(threads), rows / tokens, 1];
        let mut expand = Dispatch::new(LoraExpand { matrices, width, threads, tokens }, grid)
            .labelled(format!("lora_expand {}x{width}", lora.rank))
            .reads("low_rank", low_rank)
            .reads("base", self.buffer_of(base))
            .writes("out", self.buffer_of(value));
        expand.flops = 2 * u64::from(rows * lora.rank) * u64::from(width);

        for dispatch in [shrink, expand] {
            let dispatch = self.bind_lora(dispatch, x);
            self.dispatches.push(dispatch);
        }
    }
}
