use crate::{Value, WeightId};

/// Rotary position embedding: pair `i` of a head, `(a, b)`, becomes
/// `magnitude * (a cos θ - b sin θ, a sin θ + b cos θ)` with `θ = position * frequencies[i]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Whole heads, side by side.
    pub x: Value,
    /// The width of a head.
    pub head_size: u32,
    /// A vector of radians per position, one for each pair. Values beyond the pairs are not turned.
    pub frequencies: WeightId,
    /// Which values form a pair.
    pub pairing: Pairing,
    /// Scales the turned values.
    pub magnitude: f32,
    /// Scales the whole head, by more at later positions.
    pub position_scale: Option<PositionScale>,
    /// Rows beyond this position are turned and scaled as if they were at it.
    pub last_position: Option<u32>,
}

impl Rope {
    /// A plain turn, which scales nothing.
    pub fn new(x: Value, head_size: u32, frequencies: WeightId, pairing: Pairing) -> Self {
        Self { x, head_size, frequencies, pairing, magnitude: 1.0, position_scale: None, last_position: None }
    }

    /// The position by which it turns and scales a row at `position`.
    pub fn position(&self, position: u32) -> u32 {
        position.min(self.last_position.unwrap_or(u32::MAX))
    }

    /// Its turn, apart from what is turned.
    pub fn rotation(&self) -> RopeParams {
        RopeParams { frequencies: self.frequencies, pairing: self.pairing, magnitude: self.magnitude }
    }
}

/// The turn of a [`Rope`], for an op that applies it to cached keys.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "`Rope` documents them")]
pub struct RopeParams {
    pub frequencies: WeightId,
    pub pairing: Pairing,
    pub magnitude: f32,
}

/// Which two values of a head are pair `i` of `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + n`.
    Halves,
}

/// The factor `1 + strength * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the formula documents them")]
pub struct PositionScale {
    pub strength: f32,
    pub period: u32,
}
