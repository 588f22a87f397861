use serde::Serialize;

use crate::Float;

/// The gated delta rule (Gated DeltaNet).
///
/// Grid: runs of [`COLUMNS`](Self::COLUMNS) columns, value heads, sequences. Buffers: reads `spans`, `rows`, `qkv`,
/// `alpha`, `beta` and `constants`, and writes `state` and `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaNet {
    /// The number of value heads.
    pub heads: u32,
    /// The number of key heads, and of query heads.
    pub key_heads: u32,
    /// The width of every head.
    pub head_size: u32,
    /// Guards the normalisation of the keys and queries.
    pub eps: Float,
    /// The tokens that are loaded into workgroup memory at a time, at most 8.
    pub batch: u32,
    /// Where the heads' decay rates start in `constants`, in words.
    pub decay: u32,
    /// Where the heads' biases of `alpha` start in `constants`, in words.
    pub alpha_bias: u32,
}

impl DeltaNet {
    /// The columns of a head's state that one workgroup takes.
    pub const COLUMNS: u32 = 32;
}
