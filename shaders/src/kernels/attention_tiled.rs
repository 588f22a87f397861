use serde::Serialize;

use crate::parts::{KvCacheLayout, QueryLayout, RelativeBias, VisiblePositions};

/// Flash attention for prefill, in f32 and without cooperative matrices.
///
/// Its grid and its buffers are those of [`AttentionCoop`](super::AttentionCoop).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct AttentionTiled {
    /// The KV cache.
    pub cache: KvCacheLayout,
    /// The positions that a token attends to.
    pub visible: VisiblePositions,
    /// The queries.
    pub queries: QueryLayout,
    /// The relative position bias.
    pub relative_bias: Option<RelativeBias>,
    /// Whether the kernel writes each split's partial result, for [`AttentionMerge`](super::AttentionMerge).
    pub partial: bool,
}

impl AttentionTiled {
    /// The tokens of a tile.
    pub const TILE_ROWS: u32 = 32;
}
