use serde::Serialize;

/// Copies KV cache pages or state slots within one buffer.
///
/// Grid: any number of workgroups, which share out the words of a block. Buffers: reads `copies`, and writes `blocks`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CopyBlocks {
    /// The threads of a workgroup.
    pub threads: u32,
    /// The length of a page or a state slot.
    pub block_words: u32,
    /// The words that a thread has in flight.
    pub loads: u32,
}
