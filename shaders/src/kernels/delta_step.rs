use serde::Serialize;

use crate::parts::{DeltaInputs, DeltaShape};

/// The gated delta rule (Gated DeltaNet), token by token, for a step in which every sequence has few tokens.
///
/// Grid: runs of [`columns`](Self::columns) columns, value heads, tokens. Buffers: reads `rows` and those of the
/// [`DeltaInputs`], and writes `state` and `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaStep {
    /// The heads.
    pub shape: DeltaShape,
    /// The columns of a head's state that one workgroup takes, a multiple of 4.
    pub columns: u32,
    /// The tokens that a workgroup loads at a time.
    pub tokens: u32,
    /// Whether every sequence has exactly one token.
    pub decodes: bool,
    /// The inputs. The kernel does not advance the history of a fused convolution.
    pub inputs: DeltaInputs,
}

impl DeltaStep {
    /// The threads that share a column.
    pub const LANES: u32 = 8;

    /// The bytes of workgroup memory that the kernel needs, at most.
    pub fn workgroup_bytes(&self) -> u32 {
        let token_bytes = 4 * (2 * self.shape.head_size + self.columns) + 16;
        self.tokens * token_bytes + 2 * Self::LANES * (8 * self.columns + 16)
    }
}
