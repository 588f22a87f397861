use serde::Serialize;

use crate::parts::{HeadTransform, KvCacheLayout};

/// Applies RMSNorm, RoPE and Hadamard transforms to attention heads, and writes keys and values to the KV cache.
///
/// Grid: the heads of `output` and then the KV heads, tokens.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Heads {
    /// The threads of a workgroup, a multiple of 16.
    pub threads: u32,
    /// The width of every head.
    pub head_size: u32,
    /// The heads that the kernel reads from `x` and writes to `out`.
    pub output: Option<HeadsOutput>,
    /// The heads that the kernel reads from `keys` and `values` and writes to `cache`.
    pub cache_write: Option<HeadsCacheWrite>,
    /// Whether any transform has a norm.
    pub has_norm: bool,
    /// Whether the kernel reads the tokens' positions from `rows`, as RoPE and a write to the KV cache must.
    pub has_positions: bool,
    /// Whether the kernel reads `constants`, which holds the weights of norms and the frequencies of RoPE.
    pub has_constants: bool,
}

/// The heads that [`Heads`] writes to a buffer, which are usually queries.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct HeadsOutput {
    /// The number of heads in a token's row of `x`.
    pub heads: u32,
    /// One or two transforms of `x`. Each fills one set of heads.
    pub transforms: Vec<HeadTransform>,
    /// The sets of heads in a token's row of `out`.
    pub sets: u32,
    /// The set that the first transform fills.
    pub first_set: u32,
}

/// The keys and values that [`Heads`] writes to a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct HeadsCacheWrite {
    /// The KV cache.
    pub cache: KvCacheLayout,
    /// The transform of the keys.
    pub key: HeadTransform,
    /// The transform of the values.
    pub value: HeadTransform,
}
