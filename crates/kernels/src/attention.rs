use crate::{KvCacheId, RopeParams, StateId, Value};

/// For each head of each row, `softmax(scale * query · keys) · values` over the positions that the row sees.
/// With `g` query heads for each cached head, query head `h` reads cached head `h / g`.
///
/// A causal row at position `p` with a window sees up to three runs of positions, under one softmax.
/// With `start = max(p + 1 - window, 0)`, and `count` 0 without sinks:
///
/// | Positions `j` | If | Found at | Scored with |
/// |---|---|---|---|
/// | `0..min(count, start)` | `sinks` | `j` of `cache` | [`Sinks::queries`] |
/// | `count..start` | `older` | `j + window` of `older` | `queries` |
/// | `start..=p` | always | `j` of `cache` | `queries` |
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Whole heads, side by side.
    pub queries: Value,
    /// It must hold every position that a row sees in it, this step's too.
    pub cache: KvCacheId,
    /// Multiplies the scores.
    pub scale: f32,
    /// A row at position `p` sees nothing before `p + 1 - window`, except through `sinks` and `older`.
    pub window: Option<u32>,
    /// Whether a row sees nothing after itself. If not, it sees all of its sequence's rows in the step.
    pub causal: bool,
    /// The first positions, which stay in sight. It needs `causal` and a window.
    pub sinks: Option<Sinks>,
    /// The positions that the window has passed, as [`Op::CacheAge`](crate::Op::CacheAge) stored them with a lag
    /// of `window`. It is `Q8_0` or `Q4_0`, with the heads of `cache`, in a group without a window. It needs
    /// `causal`, a window, and an `F16` `cache`.
    pub older: Option<KvCacheId>,
}

impl Attention {
    /// Causal attention to every position so far.
    pub fn new(queries: Value, cache: KvCacheId, scale: f32) -> Self {
        Self { queries, cache, scale, window: None, causal: true, sinks: None, older: None }
    }
}

/// The first positions of a sequence, which a row sees even after its window has passed them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sinks {
    /// From 1 to [`PAGE_TOKENS`](crate::PAGE_TOKENS).
    pub count: u32,
    /// What scores those that the window has passed. As wide as the attention's queries, and may be them.
    pub queries: Value,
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

/// Causal [`Attention`] in which the value at position `j` is `basis + difference`, and the key is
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
