use crate::{
    Attention, BasisAttention, BasisOp, BufferId, CachePolicy, KvCacheId, Rope, StateId, Value, WeightId,
};

/// One part of a model. It maps rows of f32 to rows of f32, a row for each token.
///
/// An op makes one new [`Value`] and changes no other. A *vector* is an F32 weight with one row.
/// The enum is exhaustive on purpose: a backend must not compile while it lacks an op.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's formula documents its fields")]
pub enum Op {
    /// The row of `table` that the token names.
    Embed { table: WeightId },
    /// `x / sqrt(mean(x²) + eps) * weight`, over each run of `size` values. `weight` is a vector of `size`.
    Norm { x: Value, weight: Option<WeightId>, size: u32, eps: f32 },
    /// The dot product of `x` with each row of `weight`, plus the vector `bias`.
    MatMul { x: Value, weight: WeightId, bias: Option<WeightId> },
    /// `a + b`.
    Add { a: Value, b: Value },
    /// `x * factor * weight`, where the vector `weight` is repeated to the width of `x`.
    Scale { x: Value, factor: f32, weight: Option<WeightId> },
    /// `cap * tanh(x / cap)`.
    SoftCap { x: Value, cap: f32 },
    /// `activation(gate) * x`. A `gate` of width 1 applies to the whole row.
    Gate { gate: Value, x: Value, activation: Activation },
    /// The `width` values of `x` from `start`.
    Slice { x: Value, start: u32, width: u32 },
    /// Turns pairs of values in each head by the row's position.
    Rope(Rope),
    /// The orthonormal Walsh-Hadamard transform of each run of `size` values, which is its own inverse:
    /// `y[i] = Σ_j (-1)^popcount(i & j) * x[j] / sqrt(size)`. `size` is a power of two from 8 to 512.
    Hadamard { x: Value, size: u32 },
    /// Stores each row's keys and values at its position. It makes no value.
    CacheWrite { keys: Value, values: Value, cache: KvCacheId },
    /// A row at position `p >= lag` reads position `p - lag` of `from`, which this step may have written, and
    /// stores it at position `p` of `to`. `from` is `F16`, and its group's window is above `lag`; `to` is `Q8_0` or
    /// `Q4_0`, with the same heads. It comes before any attention with `to` as its [`older`](CachePolicy::older) cache,
    /// and makes no value.
    CacheAge { from: KvCacheId, to: KvCacheId, lag: u32 },
    /// Softmax attention over a cache.
    Attention(Attention),
    /// An op of the experimental `basis` KV cache.
    Basis(BasisOp),
    /// A causal convolution along the sequence, for each channel `c` apart:
    /// `activation(Σ_j weight[c][j] * x[t - (taps - 1) + j][c])`. `weight` is F32, a row of `taps` for each
    /// channel. `state` holds the `taps - 1` latest rows of `x`.
    Conv { x: Value, weight: WeightId, state: StateId, activation: Activation },
    /// The gated delta rule, a recurrent stand-in for attention.
    DeltaNet(DeltaNet),
    /// Chooses the `count` experts with the highest `logits`, highest first and ties to the lower index.
    /// The row holds their indices, then the softmax of their logits. The indices are valid whatever the logits.
    Route { logits: Value, count: u32 },
    /// For each expert in `route`, the product with that expert's equal share of the rows of `weight`;
    /// the results lie side by side. `x` is one input for all, or one for each, side by side.
    ExpertMatMul { x: Value, weight: WeightId, route: Value },
    /// The sum of the experts' results in `x`, each times its share in `route` and times its expert's
    /// entry in the vector `scales`.
    ExpertSum { x: Value, route: Value, scales: Option<WeightId> },
    /// The rows of `x` that the step selects.
    Select { x: Value },
    /// Writes row `i` of `x` into row `i` of `buffer` from `column` on, for a later op or step to load.
    /// It makes no value.
    Store { x: Value, buffer: BufferId, column: u32 },
    /// Row `i` is row `i` of `buffer`, unless its sequence has a [`buffer_row`](crate::Sequence::buffer_row).
    /// It sees what earlier ops of the pass stored, and not what later ones store. A buffer begins as zeros.
    Load { buffer: BufferId },
    /// Draws a token from the last selected row of each sequence that asks for one, as
    /// [`Sampler::draw`](weftline_sampling::Sampler::draw) does, and leaves it in the slot. A sequence
    /// that [verifies](crate::Sequence::verify) draws from its rows in turn. It makes no value.
    Sample { logits: Value },
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x`.
    Identity,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// The tanh form: `x * sigmoid(2 * sqrt(2 / π) * (x + 0.044715 * x³))`.
    Gelu,
}

/// Row by row, for each value head `h` with its `head_size²` state `S` and key head `h % key_heads`:
///
/// ```text
/// q ← q / sqrt(Σq² + eps)      k ← k / sqrt(Σk² + eps)
/// S ← S * exp(decay[h] * softplus(alpha[h] + alpha_bias[h]))
/// S ← S + k (sigmoid(beta[h]) * (v - Sᵀk))ᵀ
/// output = Sᵀq / sqrt(head_size)
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaNet {
    /// The heads of `q`, then of `k`, then of `v`.
    pub qkv: Value,
    /// One for each value head.
    pub alpha: Value,
    /// One for each value head.
    pub beta: Value,
    /// A vector, one for each value head.
    pub decay: WeightId,
    /// A vector, one for each value head.
    pub alpha_bias: WeightId,
    /// Every value head's `S`.
    pub state: StateId,
    /// The number of heads in `q`, and in `k`.
    pub key_heads: u32,
    /// The width of every head.
    pub head_size: u32,
    /// Guards the division.
    pub eps: f32,
}

impl Op {
    /// The name that the op has in every backend.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Norm { .. } => "norm",
            Self::MatMul { .. } => "matmul",
            Self::Add { .. } => "add",
            Self::Scale { .. } => "scale",
            Self::SoftCap { .. } => "soft_cap",
            Self::Gate { .. } => "gate",
            Self::Slice { .. } => "slice",
            Self::Rope(_) => "rope",
            Self::CacheWrite { .. } => "cache_write",
            Self::Hadamard { .. } => "hadamard",
            Self::CacheAge { .. } => "cache_age",
            Self::Attention(_) => "attention",
            Self::Basis(BasisOp::Index { .. }) => "basis_index",
            Self::Basis(BasisOp::Write { .. }) => "basis_write",
            Self::Basis(BasisOp::Attention(_)) => "basis_attention",
            Self::Conv { .. } => "conv",
            Self::DeltaNet(_) => "delta_net",
            Self::Route { .. } => "route",
            Self::ExpertMatMul { .. } => "expert_matmul",
            Self::ExpertSum { .. } => "expert_sum",
            Self::Select { .. } => "select",
            Self::Store { .. } => "store",
            Self::Load { .. } => "load",
            Self::Sample { .. } => "sample",
        }
    }

    /// The values that the op reads.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed { .. }
            | Self::Load { .. }
            | Self::CacheAge { .. }
            | Self::Basis(BasisOp::Index { .. }) => {
                vec![]
            }
            Self::Norm { x, .. }
            | Self::MatMul { x, .. }
            | Self::Scale { x, .. }
            | Self::SoftCap { x, .. }
            | Self::Slice { x, .. }
            | Self::Rope(Rope { x, .. })
            | Self::Hadamard { x, .. }
            | Self::Attention(Attention { queries: x, policy: CachePolicy { sinks: None, .. }, .. })
            | Self::Basis(BasisOp::Attention(BasisAttention { queries: x, .. }))
            | Self::Conv { x, .. }
            | Self::Route { logits: x, .. }
            | Self::Select { x }
            | Self::Store { x, .. }
            | Self::Sample { logits: x } => vec![x],
            Self::Add { a, b }
            | Self::Gate { gate: a, x: b, .. }
            | Self::CacheWrite { keys: a, values: b, .. }
            | Self::ExpertMatMul { x: a, route: b, .. }
            | Self::ExpertSum { x: a, route: b, .. } => vec![a, b],
            Self::Attention(Attention {
                queries, policy: CachePolicy { sinks: Some(sinks), .. }, ..
            }) => vec![queries, sinks.queries],
            Self::Basis(BasisOp::Write { keys, values, index, .. }) => vec![keys, values, index],
            Self::DeltaNet(DeltaNet { qkv, alpha, beta, .. }) => vec![qkv, alpha, beta],
        }
    }

    /// Whether the op changes a cache, a state or a buffer, and so runs even if nothing reads its value.
    pub(crate) fn has_effect(&self) -> bool {
        matches!(
            self,
            Self::CacheWrite { .. }
                | Self::CacheAge { .. }
                | Self::Basis(BasisOp::Index { .. })
                | Self::Basis(BasisOp::Write { .. })
                | Self::Conv { .. }
                | Self::DeltaNet(_)
                | Self::Store { .. }
        )
    }
}
