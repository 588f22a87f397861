//! Turns an attention's `CachePolicy` into the tiers of the KV cache that the attention reads. This file is the only
//! part of lowering that looks at sliding windows, attention sinks (StreamingLLM) and the older tier.

use weftline_kernels::{CachePolicy, KvCacheId};
use weftline_shaders::parts::VisiblePositions;

/// The part of an attention's positions that one dispatch reads.
#[derive(Clone, Copy)]
pub struct Tier {
    pub cache: KvCacheId,
    pub visible: VisiblePositions,
    /// The most positions that a token sees in this tier, not counting attention sinks.
    pub depth: u32,
}

impl Tier {
    /// The tier in the attention's own `cache`, for sequences of at most `length` tokens.
    pub fn recent(cache: KvCacheId, policy: CachePolicy, causal: bool, length: u32) -> Self {
        let visible = VisiblePositions::Recent { window: policy.window, sinks: sink_count(policy), causal };
        let depth = policy.window.map_or(length, |window| window.min(length));
        Self { cache, visible, depth }
    }

    /// The tier of the positions that have left the sliding window, if the policy keeps them.
    pub fn older(policy: CachePolicy, length: u32) -> Option<Self> {
        let cache = policy.older?;
        let window = policy.window?;
        // The older tier stores position `j` in entry `j + window`, and the recent tier still has the sinks.
        let visible = VisiblePositions::Older { first: window + sink_count(policy) };
        Some(Self { cache, visible, depth: length.saturating_sub(window).max(1) })
    }

    /// The number of splits that the attention sinks add to the dispatch.
    pub fn sink_splits(&self) -> u32 {
        match self.visible {
            VisiblePositions::Recent { sinks, .. } if sinks > 0 => 1,
            _ => 0,
        }
    }
}

/// Whether a token sees one unbroken range of positions, all in the attention's own KV cache.
pub fn is_one_range(policy: CachePolicy) -> bool {
    policy.sinks.is_none() && policy.older.is_none()
}

fn sink_count(policy: CachePolicy) -> u32 {
    policy.sinks.map_or(0, |sinks| sinks.count)
}
