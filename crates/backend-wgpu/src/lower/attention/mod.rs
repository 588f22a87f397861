//! Lowers attention over the paged KV cache, with the ops around it: QK-norm, RoPE, Hadamard transforms and the write
//! to the KV cache.
//!
//! In plain decoding, and for a few tokens of one sequence, the flash decoding kernel fuses the norms and RoPE of the
//! queries and keys, and the write to the KV cache. Otherwise one dispatch before the attention does all of those, and
//! any Hadamard transforms.
//!
//! | File | Job |
//! |---|---|
//! | `fusion` | Decides which dispatch does each op |
//! | `heads` | Finds the ops that a kernel can apply to heads as it loads them |
//! | `policy` | Turns a cache policy (sliding window, attention sinks, older tier) into tiers to read |
//! | `tiling` | Divides the work among workgroups, including the splits of split-K |
//! | `preparation` | Emits the dispatch before an attention |
//! | `emit` | Emits the attention kernels, and the merge of their splits |
//! | `kv_cache` | Describes and binds a KV cache, and moves positions to its older tier |
//! | `basis` | Lowers the ops of the experimental `basis` KV cache |

mod basis;
mod emit;
mod fusion;
mod heads;
mod kv_cache;
mod policy;
mod preparation;
mod tiling;

use self::emit::FusedAttention;
use self::preparation::Preparation;
use super::Lowering;

/// The dispatches that take the place of one attention op, or of one write to the KV cache.
#[derive(Default)]
pub struct AttentionFusion<'a> {
    preparations: Vec<Preparation<'a>>,
    attention: Option<FusedAttention<'a>>,
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, fusion: &AttentionFusion<'_>) {
        for preparation in &fusion.preparations {
            self.prepare(preparation);
        }
        if let Some(attention) = &fusion.attention {
            self.attend(attention);
        }
    }
}
