use serde::Serialize;

/// Draft verification: appends a sequence's sampled tokens up to the first one that differs from its draft.
///
/// Grid: sample requests. Buffers: reads `requests`, `results` and `rows`, and writes `samplers`, `adjustments`,
/// `slots` and `sampled`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct SampleAccept {
    /// The most results that `sampled` holds for each sequence.
    pub ring_length: u32,
}
