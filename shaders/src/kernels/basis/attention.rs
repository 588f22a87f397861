use serde::Serialize;

use super::BasisLayout;
use crate::parts::{QueryLayout, Rope, VisiblePositions};

/// Attention over a basis KV cache.
///
/// Grid: query heads, splits, tokens. Buffers: reads `rows`, `block_tables`, `cache`, `table` and `queries`, and writes
/// `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct BasisAttention {
    /// The KV cache.
    pub basis: BasisLayout,
    /// The positions that a token attends to, which cannot include attention sinks or an older tier.
    pub visible: VisiblePositions,
    /// The queries.
    pub queries: QueryLayout,
    /// The RoPE of the rebuilt keys, whose frequencies the kernel reads from `constants`.
    pub rope: Option<Rope>,
    /// Whether the kernel writes each split's partial result, for [`AttentionMerge`](crate::kernels::AttentionMerge).
    pub partial: bool,
}

impl BasisAttention {
    /// The positions that a workgroup scores at a time.
    pub const TILE: u32 = 64;
}
