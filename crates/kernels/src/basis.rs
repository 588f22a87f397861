//! The experimental `basis` KV cache, which stores each position as a difference from its token's first occurrence.
//!
//! This module holds the cache's types, its ops and their shape rules.

use crate::error::ensure;
use crate::shapes::{ShapeRules, ensure_positive, exact_quotient};
use crate::{CacheEncoding, CachePolicy, Error, KvCache, KvCacheId, Op, Result, RopeParams, StateId, Value};

/// The ops of a [`Basis`] cache.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's description documents its fields")]
pub enum BasisOp {
    /// Looks up each token in its sequence's [`Basis`] tables, which have `rows` rows. In the order of positions, a
    /// token that has no table row yet takes the next free row.
    ///
    /// A row of the result has two numbers. The first is the token's table row, or `rows` if the token has none and
    /// none is free. The second is 1 if the token took the row at this position, and otherwise 0. `state` has `rows
    /// + 1` numbers, for the tokens in the table and their count.
    Index { state: StateId, rows: u32 },
    /// First, each token that took a table row in `index` stores its keys and values there, rounded to f16. Then every
    /// token stores, at its position, its table row and its difference from that row. The keys have had no RoPE yet.
    /// This op makes no value.
    Write { keys: Value, values: Value, index: Value, basis: Basis },
    /// Softmax attention over a [`Basis`].
    Attention(BasisAttention),
}

impl BasisOp {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Index { .. } => "basis_index",
            Self::Write { .. } => "basis_write",
            Self::Attention(_) => "basis_attention",
        }
    }

    pub(crate) fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Index { .. } => Vec::new(),
            Self::Write { keys, values, index, .. } => vec![keys, values, index],
            Self::Attention(BasisAttention { queries, .. }) => vec![queries],
        }
    }

    pub(crate) fn has_effect(&self) -> bool {
        matches!(self, Self::Index { .. } | Self::Write { .. })
    }
}

/// A KV cache that stores each position as its difference from the first occurrence of its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Basis {
    /// The differences, encoded as [`CacheEncoding::Basis`]. A position whose stored table row is out of range has a
    /// basis of zeros, so a page may hold arbitrary bytes.
    pub cache: KvCacheId,
    /// The table of first occurrences. A row is one token's keys and values in f16, and takes [`KvCache::width`] of
    /// the state's f32 numbers. A backend need not clear the table at position 0, because a row is written before it
    /// is read.
    pub table: StateId,
}

/// Causal [`Attention`](crate::Attention) in which the value at position `j` is `basis + difference`, and the key is
/// `basis + difference` with the RoPE of position `j` applied.
#[derive(Clone, Debug, PartialEq)]
pub struct BasisAttention {
    /// Whole heads, side by side, with RoPE already applied.
    pub queries: Value,
    /// The cache, which must hold every position that a token sees, those of this step too.
    pub basis: Basis,
    /// The factor that multiplies the attention scores.
    pub scale: f32,
    /// The sliding window. A token at position `p` sees nothing before `p + 1 - window`.
    pub window: Option<u32>,
    /// The RoPE that is applied to the keys as they are read, if the model has RoPE.
    pub rotation: Option<RopeParams>,
}

impl BasisAttention {
    /// Which positions a token sees. A basis cache has neither attention sinks nor an older tier.
    pub fn policy(&self) -> CachePolicy {
        CachePolicy { window: self.window, ..CachePolicy::default() }
    }
}

impl ShapeRules<'_> {
    /// Checks a basis op, and returns the width of its value.
    pub(crate) fn basis_op(&self, op: &BasisOp) -> Result<u32> {
        match *op {
            BasisOp::Index { state, rows } => {
                ensure_positive("the number of rows", rows as f32)?;
                self.check_state(state, u64::from(rows) + 1)?;
                Ok(2)
            }
            BasisOp::Write { keys, values, index, basis } => {
                let cache = self.basis_cache(basis)?;
                self.check_keys_and_values(keys, values, cache)?;
                let Op::Basis(BasisOp::Index { state, rows }) = *self.plan.op(index) else {
                    return Err(Error::Shape("its index does not come from a basis_index op".into()));
                };
                ensure!(state != basis.table, Shape, "its table and its index need separate states");
                self.check_state(basis.table, u64::from(rows) * u64::from(cache.width()))?;
                Ok(0)
            }
            BasisOp::Attention(BasisAttention { queries, basis, scale, window, rotation }) => {
                let cache = self.basis_cache(basis)?;
                if let Some(params) = rotation {
                    self.check_rope_params(params, cache.head_size)?;
                }
                self.attention_width(queries, cache, scale, window)
            }
        }
    }

    /// The KV cache of `basis`, if it has the basis encoding and the table has whole rows.
    fn basis_cache(&self, basis: Basis) -> Result<&KvCache> {
        let cache = self.cache(basis.cache)?;
        let encoding = cache.encoding;
        ensure!(encoding == CacheEncoding::Basis, Shape, "its cache is {encoding:?}, not Basis");
        exact_quotient(self.state_size(basis.table)?, cache.width())?;
        Ok(cache)
    }
}
