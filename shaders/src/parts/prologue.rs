//! The input of a matmul: the op that is fused before it, and the encoding of its activations.

use serde::Serialize;

use super::Activation;
use crate::Float;

/// How a kernel reads the f32 input of a matmul from the buffer `x`. At most one of `norm` and `gate` is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Prologue {
    /// The length of an input row.
    pub columns: u32,
    /// The RMSNorm to apply to each row.
    pub norm: Option<PrologueNorm>,
    /// Multiplies `x` by this function of the buffer `gate`.
    pub gate: Option<Activation>,
}

/// An RMSNorm over whole rows of a matmul's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct PrologueNorm {
    /// The word of the buffer `constants` at which the norm's weight begins, if it has a weight.
    pub weight: Option<u32>,
    /// The term that is added to the mean of the squares.
    pub eps: Float,
}

/// The type in which a kernel multiplies activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivationEncoding {
    /// The values as they are.
    F32,
    /// Half precision, with one scale for each row.
    F16,
    /// Signed bytes, with one scale for each chunk of 32.
    Int8,
}

/// The layout of the buffer `activations`, which `wgsl/quantize_activations.wgsl` writes and describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ActivationLayout {
    encoding: ActivationEncoding,
    /// The length of a row with its scales, in quads of words.
    row_quads: u32,
}

impl ActivationLayout {
    /// The layout of rows of `chunks` chunks of 32 values.
    pub fn new(encoding: ActivationEncoding, chunks: u32) -> Self {
        let row_quads = match encoding {
            ActivationEncoding::F32 => 8 * chunks,
            // The row's scale takes a whole cache line, so that rows stay aligned.
            ActivationEncoding::F16 => 4 * chunks + 8,
            ActivationEncoding::Int8 => 2 * chunks + chunks.div_ceil(4),
        };
        Self { encoding, row_quads }
    }

    /// The length of a row with its scales, in words.
    pub fn row_words(self) -> u32 {
        4 * self.row_quads
    }
}
