use serde::Serialize;

use crate::parts::MatmulOperands;

/// A tiled GEMM without cooperative matrices.
///
/// Buffers: those of [`MatmulOperands`], `activations`, and `tiles` in an MoE matmul.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matmul {
    /// The matrices and their epilogues.
    pub operands: MatmulOperands,
}

impl Matmul {
    /// The tokens of a workgroup's tile.
    pub const TILE_TOKENS: u32 = 32;
    /// The outputs of a workgroup's tile.
    pub const TILE_OUTPUTS: u32 = 64;
}
