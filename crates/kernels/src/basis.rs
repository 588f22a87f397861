//! The experimental `basis` KV cache, which stores each position as a difference from its token's first occurrence.

use crate::{KvCacheId, RopeParams, StateId, Value};

/// The ops of a [`Basis`] cache.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's description documents its fields")]
pub enum BasisOp {
    /// Finds each token in its sequence's [`Basis`] tables of `rows` rows. In the order of positions, a token that has
    /// no table row yet takes the next free one. The result is two wide: the table row, or `rows` if the token has none
    /// and none is free; then 1 if this token took the row, and otherwise 0. `state` is `rows + 1` numbers, for the
    /// tokens and their count.
    Index { state: StateId, rows: u32 },
    /// First, each token that took a table row in `index` stores its keys and values there, rounded to f16. Then every
    /// token stores, at its position, its table row and its difference from that row. The keys have had no RoPE yet.
    /// This op makes no value.
    Write { keys: Value, values: Value, index: Value, basis: Basis },
    /// Softmax attention over a [`Basis`].
    Attention(BasisAttention),
}

/// A cache that stores each position as its difference from the first occurrence of its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Basis {
    /// Encoded as [`CacheEncoding::Basis`](crate::CacheEncoding::Basis). A position that names no row of the
    /// table, whatever its page holds, has a basis of zeros.
    pub cache: KvCacheId,
    /// The table: a row is one token's keys and values in f16, which take [`KvCache::width`](crate::KvCache::width)
    /// of the state's numbers. It need not be cleared at position 0, as a row is written before it is read.
    pub table: StateId,
}

/// Causal [`Attention`](crate::Attention) in which the value at position `j` is `basis + difference`, and the key is
/// `basis + difference` turned by `rotation` at `j`.
#[derive(Clone, Debug, PartialEq)]
pub struct BasisAttention {
    /// Whole heads, side by side, already turned.
    pub queries: Value,
    /// It must hold every position that a row sees, this step's too.
    pub basis: Basis,
    /// Multiplies the scores.
    pub scale: f32,
    /// A row at position `p` sees nothing before `p + 1 - window`.
    pub window: Option<u32>,
    /// How to turn the keys, if at all.
    pub rotation: Option<RopeParams>,
}
