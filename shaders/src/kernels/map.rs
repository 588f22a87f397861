use serde::Serialize;

use crate::Float;
use crate::parts::{Activation, Glu};

/// An elementwise op or a copy, with a thread for each value.
///
/// Grid: runs of `threads` columns, rows. Buffers: reads `x`, and writes `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Map {
    /// The threads of a workgroup.
    pub threads: u32,
    /// The number of values that the op computes for each row.
    pub width: u32,
    /// The op.
    pub op: MapOp,
}

/// The ops of [`Map`], with the further buffers that each op reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum MapOp {
    /// Adds the buffer `addend`.
    Add,
    /// Multiplies by a number, and optionally by a vector.
    Scale {
        /// The number.
        factor: Float,
        /// The length of the vector in the buffer `weight`, which is repeated across the row.
        weight_length: Option<u32>,
    },
    /// Computes `cap * tanh(x / cap)`.
    SoftCap {
        /// The bound of the results.
        cap: Float,
    },
    /// Applies an activation.
    Activate {
        /// The activation.
        activation: Activation,
    },
    /// Multiplies by an activation of the buffer `gate`, as in SwiGLU.
    Gate {
        /// The activation.
        activation: Activation,
        /// Whether `gate` has one value for each row, rather than one for each value of `x`.
        whole_row: bool,
    },
    /// Joins the buffer `gate` and `x` by a gated linear unit.
    Glu {
        /// The function.
        unit: Glu,
    },
    /// Computes `x + tanh(gain) * update - tanh(forget) * x`, from the buffers of those names.
    Blend,
    /// Copies a row of `x`, and then the same row of the buffer `tail`.
    Concat {
        /// The width of a row of `x`.
        x_width: u32,
    },
    /// Copies each head of `x`, and then the same head of the buffer `tail`.
    ConcatHeads {
        /// The values of a head of `x`.
        x_size: u32,
        /// The values of a head of `tail`.
        tail_size: u32,
    },
    /// Copies a range of each head.
    SliceHeads {
        /// The values of a head of `x`.
        x_size: u32,
        /// The first value of a head to copy.
        start: u32,
        /// The number of values to copy from each head.
        size: u32,
    },
    /// Copies a range of columns.
    Slice {
        /// The width of a row of `x`.
        x_width: u32,
        /// The first column of `x` to copy.
        start: u32,
    },
    /// Applies RoPE with each row's cosines and sines in the buffer `cos_sin`.
    Rotate {
        /// The values of a head.
        head_size: u32,
        /// The distance between the two values of a pair.
        pairs: u32,
        /// The cosines in a row of `cos_sin`, which as many sines follow.
        angles: u32,
    },
    /// Limits each value to the range between the one value of the buffer `lowest` and that of `highest`.
    Clamp,
    /// Transposes a matrix of heads.
    TransposeHeads {
        /// The rows of the matrix in `x`.
        rows: u32,
        /// The values of a head.
        head_size: u32,
    },
    /// Multiplies the results of each token's MoE experts, which the buffer `route` lists, by their `scales`.
    ExpertScale {
        /// The experts that each token chose.
        chosen: u32,
    },
    /// Gathers the rows that the buffer `selected` lists.
    Select,
    /// Averages the rows from each that the buffer `selected` lists to the end of its sequence in the buffer `rows`.
    MeanPool,
    /// Gathers, for each token in the buffer `rows`, its row of a program's buffer.
    Load {
        /// The rows that `x` has in memory. Later rows read as zeros.
        kept_rows: u32,
    },
    /// Copies the row of each token in the buffer `rows` into a program's buffer.
    Store {
        /// The width of a row of `out`.
        out_width: u32,
        /// The first column of `out` to write.
        start: u32,
    },
    /// Appends the row of each token in the buffer `rows` to its sequence's history in a convolution's recurrent state.
    PushHistory {
        /// The rows of a history.
        length: u32,
    },
    /// Adds to the results of each token's MoE experts, which the buffer `route` lists, their rows of `bias`.
    ExpertBias {
        /// The experts that each token chose.
        chosen: u32,
    },
    /// Sums the results of each token's MoE experts, with the weights in the buffer `route`.
    ExpertSum {
        /// The experts that each token chose.
        chosen: u32,
        /// Whether the buffer `scales` has a further factor for each expert.
        has_scales: bool,
    },
}
