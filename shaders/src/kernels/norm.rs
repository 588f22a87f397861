use serde::Serialize;

use crate::Float;

/// RMSNorm.
///
/// Grid: runs of `size` values, rows. Buffers: reads `x`, and writes `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Norm {
    /// The threads of a workgroup, a multiple of 16.
    pub threads: u32,
    /// The width of a row.
    pub width: u32,
    /// The number of values that are normalised together.
    pub size: u32,
    /// Guards the division.
    pub eps: Float,
    /// Whether the result is multiplied by the `size` values in the buffer `weight`.
    pub has_weight: bool,
}
