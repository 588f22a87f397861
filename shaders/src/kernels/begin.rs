use serde::Serialize;

/// Starts a forward pass: completes the host's token rows from the sequence slots, and advances the slots.
///
/// Grid: runs of [`THREADS`](Self::THREADS) tokens. Buffers: reads `host_rows` and `samplers`, and writes `rows` and
/// `slots`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Begin {}

impl Begin {
    /// The threads of a workgroup. The tables of rows must be padded to a multiple of this number.
    pub const THREADS: u32 = 64;
}
