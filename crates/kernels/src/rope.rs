//! Rotary position embedding (RoPE).

use crate::{Value, WeightId};

/// Rotary position embedding: pair `i` of a head, `(a, b)`, becomes
/// `magnitude * (a cos θ - b sin θ, a sin θ + b cos θ)` with `θ = position * frequencies[i]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The query or key heads, side by side.
    pub x: Value,
    /// The width of a head.
    pub head_size: u32,
    /// A vector with the frequency of each pair, in radians per position. Values of a head beyond the pairs are not
    /// rotated (partial RoPE).
    pub frequencies: WeightId,
    /// Which values form a pair.
    pub pairing: Pairing,
    /// The factor that multiplies the rotated values, such as YaRN's attention factor.
    pub magnitude: f32,
    /// A factor that multiplies the whole head, and grows with the position.
    pub position_scale: Option<PositionScale>,
    /// Tokens beyond this position are rotated and scaled as if they were at this position.
    pub last_position: Option<u32>,
}

impl Rope {
    /// Plain RoPE, without any scaling.
    pub fn new(x: Value, head_size: u32, frequencies: WeightId, pairing: Pairing) -> Self {
        Self { x, head_size, frequencies, pairing, magnitude: 1.0, position_scale: None, last_position: None }
    }

    /// The position whose rotation and scale apply to a token at `position`: see
    /// [`last_position`](Self::last_position).
    pub fn position(&self, position: u32) -> u32 {
        position.min(self.last_position.unwrap_or(u32::MAX))
    }

    /// The RoPE parameters, without the input.
    pub fn rotation(&self) -> RopeParams {
        RopeParams { frequencies: self.frequencies, pairing: self.pairing, magnitude: self.magnitude }
    }
}

/// The parameters of a [`Rope`] without its input, for an op that applies RoPE to cached keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeParams {
    /// A vector with the frequency of each pair, in radians per position.
    pub frequencies: WeightId,
    /// Which values form a pair.
    pub pairing: Pairing,
    /// The factor that multiplies the rotated values.
    pub magnitude: f32,
}

/// Which two values of a head RoPE rotates together, as pair `i` of `n` pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Values `2i` and `2i + 1` (interleaved, as in GPT-J).
    Adjacent,
    /// Values `i` and `i + n` (as in GPT-NeoX).
    Halves,
}

/// The factor `1 + strength * ln(1 + floor(position / period))`, which multiplies a head after RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the formula documents the fields")]
pub struct PositionScale {
    pub strength: f32,
    pub period: u32,
}
