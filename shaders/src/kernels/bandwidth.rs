use serde::Serialize;

/// Reads a whole buffer once, to measure memory bandwidth.
///
/// Buffers: reads `x`, and writes `out`, which needs 16 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Bandwidth {
    /// The threads of a workgroup.
    pub threads: u32,
    /// The loads of 16 bytes that each thread makes.
    pub loads: u32,
}
