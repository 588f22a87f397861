use serde::Serialize;

use crate::parts::KvCacheLayout;

/// Quantizes the positions that leave the sliding window of a tiered KV cache into its older tier.
///
/// Grid: KV heads, tokens. Buffers: reads `rows`, `block_tables` and the f16 tier `recent`, and writes `cache`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CacheAge {
    /// The older tier, which has the same heads as the recent tier.
    pub cache: KvCacheLayout,
    /// The KV cache group of the recent tier.
    pub recent_group: u32,
    /// How many positions before each token the moved position lies.
    pub lag: u32,
}
