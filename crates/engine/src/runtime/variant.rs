//! The ways in which one loaded model can compute.

/// Everything besides the tokens that determines a sequence's KV cache entries.
///
/// All sequences of a step have the same variant. The variant is also part of the prefix cache's key, so a
/// sequence never reuses entries that were computed in another way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Variant {
    /// Whether matmuls run in f32 even if the model was loaded at fast precision.
    pub exact: bool,
    /// Whether RoPE uses the model's long-context factors (LongRoPE).
    pub long_rope: bool,
}
