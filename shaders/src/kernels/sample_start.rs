use serde::Serialize;

/// Initialises the logit biases and penalty counts of new samplers.
///
/// Grid: runs of [`THREADS`](Self::THREADS) tokens, samplers. Buffers: reads `starts` and `listed`, and writes
/// `adjustments`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct SampleStart {
    /// The number of tokens in the vocabulary.
    pub vocabulary: u32,
}

impl SampleStart {
    /// The threads of a workgroup, one for each token.
    pub const THREADS: u32 = 256;
}
