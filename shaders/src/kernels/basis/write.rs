use serde::Serialize;

use super::BasisLayout;

/// Writes keys and values to a basis KV cache, in two dispatches.
///
/// Grid: KV heads, tokens. Buffers: reads `rows`, `block_tables`, `keys`, `values` and `index`, and binds `cache` and
/// `table`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct BasisWrite {
    /// The KV cache.
    pub basis: BasisLayout,
    /// Which of the two dispatches this is.
    pub stage: BasisWriteStage,
}

/// The two dispatches of [`BasisWrite`], in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BasisWriteStage {
    /// Writes the new tokens' bases to `table`.
    Bases,
    /// Writes every token's difference from its basis to `cache`.
    Differences,
}
