use serde::Serialize;

use crate::parts::MatmulOperands;

/// A tiled GEMM on cooperative matrices (tensor cores).
///
/// Buffers: those of [`MatmulOperands`], `activations` in f16, and `tiles` in an MoE matmul.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct MatmulCoop {
    operands: MatmulOperands,
    tile: CoopTile,
    /// The rows and columns of a fragment, which is one cooperative matrix.
    side: u32,
    /// Whether fragments can load from arrays of vectors.
    wide: bool,
    threads: u32,
    /// The chunks of weights that a thread loads in a step.
    weight_loads: u32,
    /// The quads of activations that a thread loads in a step.
    input_loads: u32,
    /// The fragments along the columns that a subgroup multiplies in a step.
    k_fragments: u32,
    /// The outputs that a thread stores for each fragment of a block.
    stores: u32,
}

impl MatmulCoop {
    /// The kernel for fragments of `side` by `side`, on a device with at most `subgroup` threads in a subgroup.
    /// `wide` says whether fragments can load from arrays of vectors.
    pub fn new(operands: MatmulOperands, tile: CoopTile, side: u32, subgroup: u32, wide: bool) -> Self {
        let threads = tile.subgroups() * subgroup;
        Self {
            operands,
            tile,
            side,
            wide,
            threads,
            weight_loads: (tile.outputs(side) * tile.step).div_ceil(threads),
            input_loads: (tile.tokens(side) * tile.step * 4).div_ceil(threads),
            k_fragments: tile.step * 32 / side / tile.k_splits,
            stores: (tile.token_blocks * tile.output_blocks * side * side).div_ceil(threads),
        }
    }
}

/// How a workgroup's tile is divided into blocks, each of which one subgroup multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CoopTile {
    /// The blocks along the tokens.
    pub token_blocks: u32,
    /// The blocks along the outputs.
    pub output_blocks: u32,
    /// The subgroups that share a block, each with a part of the columns (split-K).
    pub k_splits: u32,
    /// A block's fragments along the tokens.
    pub token_fragments: u32,
    /// A block's fragments along the outputs.
    pub output_fragments: u32,
    /// The chunks of 32 columns that are in workgroup memory at a time.
    pub step: u32,
}

impl CoopTile {
    /// The tokens of the tile, with fragments of `side` by `side`.
    pub fn tokens(self, side: u32) -> u32 {
        self.token_blocks * self.token_fragments * side
    }

    /// The outputs of the tile, with fragments of `side` by `side`.
    pub fn outputs(self, side: u32) -> u32 {
        self.output_blocks * self.output_fragments * side
    }

    /// The bytes of workgroup memory that the kernel needs for this tile.
    pub fn workgroup_bytes(self, side: u32) -> u32 {
        let row_quads = 4 * self.step + 1;
        let results = self.subgroups() * side * side;
        let row_factors = self.outputs(side);
        16 * (self.tokens(side) + self.outputs(side)) * row_quads + 4 * (results + row_factors)
    }

    fn subgroups(self) -> u32 {
        self.token_blocks * self.output_blocks * self.k_splits
    }
}
