use serde::Serialize;

/// Finds or assigns each token's row in its sequence's basis table.
///
/// Grid: sequences. Buffers: reads `spans` and `rows`, and writes `state` and `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct BasisIndex {
    /// The rows of each sequence's basis table.
    pub table_rows: u32,
}
