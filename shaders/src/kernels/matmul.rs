use serde::Serialize;

use crate::parts::{ActivationEncoding, MatmulOperands};

/// A tiled GEMM without cooperative matrices.
///
/// Grid: tiles of tokens, tiles of outputs. Buffers: those of [`MatmulOperands`], `activations`, and `tiles` in an MoE
/// matmul.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matmul {
    operands: MatmulOperands,
    tile: GemmTile,
    /// The chunks of weights that a thread loads in a step.
    weight_loads: u32,
    /// The chunks of activations that a thread loads in a step.
    input_loads: u32,
    /// The unused slots after each chunk of a tile's rows.
    padding: u32,
}

impl Matmul {
    /// The kernel that multiplies `operands` in tiles of the shape `tile`.
    pub fn new(operands: MatmulOperands, tile: GemmTile) -> Self {
        let loads = |rows: u32| (rows * tile.step).div_ceil(tile.output_threads * tile.token_threads);
        let weight_loads = loads(tile.outputs());
        let input_loads = loads(tile.tokens());
        Self { operands, tile, weight_loads, input_loads, padding: tile.padding() }
    }
}

/// How a workgroup's tile is divided among its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct GemmTile {
    /// The threads along the tokens, a multiple of 4.
    pub token_threads: u32,
    /// The threads along the outputs, a multiple of 8.
    pub output_threads: u32,
    /// The tokens for which a thread has sums.
    pub thread_tokens: u32,
    /// The outputs for which a thread has sums.
    pub thread_outputs: u32,
    /// The chunks of 32 columns of each row that are in workgroup memory at a time: 1, 2, 4 or 8.
    pub step: u32,
}

impl GemmTile {
    /// The tokens of the tile.
    pub fn tokens(self) -> u32 {
        self.token_threads * self.thread_tokens
    }

    /// The outputs of the tile.
    pub fn outputs(self) -> u32 {
        self.output_threads * self.thread_outputs
    }

    /// The bytes of workgroup memory that the kernel needs for this tile.
    pub fn workgroup_bytes(self, encoding: ActivationEncoding) -> u32 {
        let (weight_bytes, input_bytes) = match encoding {
            ActivationEncoding::Int8 => (48, 40),
            ActivationEncoding::F16 => (64, 64),
            ActivationEncoding::F32 => (128, 128),
        };
        let slots = |rows: u32| self.step * (rows + self.padding());
        weight_bytes * slots(self.outputs()) + input_bytes * slots(self.tokens())
    }

    /// Eight quads span the memory banks, and neighbouring threads store the chunks of one row.
    fn padding(self) -> u32 {
        8 / self.step % 8
    }
}
