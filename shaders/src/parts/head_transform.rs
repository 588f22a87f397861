use serde::Serialize;

use crate::Float;

/// What a kernel applies to attention heads as it loads them, in the order of the fields. The default is nothing.
/// See `wgsl/parts/head_transform.wgsl`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct HeadTransform {
    /// An RMSNorm over each head (QK-norm).
    pub norm: Option<HeadNorm>,
    /// A rotary position embedding.
    pub rope: Option<Rope>,
    /// The size of a Hadamard transform. Only the kernel [`Heads`](crate::kernels::Heads) can apply one.
    pub hadamard: Option<u32>,
}

/// An RMSNorm over each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct HeadNorm {
    /// Guards the division.
    pub eps: Float,
    /// Where the norm's weight starts in the buffer `constants`, in words.
    pub weight: Option<u32>,
}

/// A rotary position embedding (RoPE), for `wgsl/parts/rope.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Rope {
    /// The number of pairs of values that are rotated in each head.
    pub pairs: u32,
    /// Which values form a pair.
    pub pairing: Pairing,
    /// Where the frequencies start in the buffer `constants`, in words.
    pub frequencies: u32,
    /// The factor of the rotated values.
    pub magnitude: Float,
    /// A factor of the whole head that grows with the position.
    pub position_scale: Option<PositionScale>,
    /// Later positions are rotated and scaled as if they were this position.
    pub last_position: Option<u32>,
}

/// Which two values of a head are RoPE's pair `i` of `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pairing {
    /// Values `2i` and `2i + 1` (GPT-J style).
    Adjacent,
    /// Values `i` and `i + n` (NeoX style).
    Halves,
}

/// The factor `1 + strength * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct PositionScale {
    /// How fast the factor grows.
    pub strength: Float,
    /// The number of positions that have the same factor.
    pub period: u32,
}
