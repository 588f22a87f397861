use serde::Serialize;

/// Merges the partial results of an attention's splits under one softmax.
///
/// Grid: runs of [`columns`](Self::columns) values of a head, query heads, tokens. Buffers: reads `recent`, and writes
/// `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct AttentionMerge {
    /// The teams of [`columns`](Self::columns) threads that share out the splits.
    pub teams: u32,
    /// The values of a head that one workgroup takes.
    pub columns: u32,
    /// The width of a head.
    pub head_size: u32,
    /// The number of query heads.
    pub query_heads: u32,
    /// The splits over the attention's own KV cache.
    pub splits: u32,
    /// The splits over the older tier of a tiered KV cache, whose results the kernel reads from `older`.
    pub older_splits: Option<u32>,
    /// Set if the buffer `sink_logits` has one more score for each query head, which has no value.
    pub sink_logits: Option<SinkLogitRows>,
}

/// The rows of the buffer `sink_logits`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SinkLogitRows {
    /// All tokens share one row.
    Shared,
    /// Each token has its own row.
    PerToken,
}
