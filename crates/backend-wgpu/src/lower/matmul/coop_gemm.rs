//! Chooses how the GEMM on cooperative matrices divides its work, from the matmul's shape and the device alone.

use weftline_shaders::kernels::{CoopTile, Cooperative};
use weftline_shaders::parts::FragmentOrder;

use super::shape::MatmulShape;
use crate::capabilities::Capabilities;
use crate::weights::CHUNK;

/// `subgroups` counts along the tokens and the columns, and `fragments` along the tokens and the weight rows.
const fn tile(subgroups: [u32; 2], fragments: [u32; 2], step: u32, stages: u32) -> CoopTile {
    CoopTile {
        token_blocks: subgroups[0],
        k_splits: subgroups[1],
        token_fragments: fragments[0],
        row_fragments: fragments[1],
        step,
        stages,
        // A short stage ends before the next one's activations arrive, but a tall block has no registers to spare.
        input_prefetch: if stages == 4 && fragments[0] <= 2 { 2 } else { 1 },
    }
}

/// The tiles to choose from. Of two that cost the same, the earlier one measured faster.
const TILES: &[CoopTile] = &[
    tile([4, 1], [2, 8], 4, 2),
    tile([2, 2], [4, 4], 8, 4),
    tile([2, 2], [2, 8], 4, 2),
    tile([2, 2], [2, 4], 8, 4),
    tile([1, 4], [2, 4], 16, 4),
    tile([1, 4], [2, 4], 8, 4),
    tile([1, 4], [2, 2], 16, 4),
    tile([1, 4], [1, 2], 16, 4),
    FALLBACK_TILE,
];

/// The tile that every device with cooperative matrices can run.
const FALLBACK_TILE: CoopTile = tile([1, 4], [1, 4], 8, 4);

/// The most workgroups that share a tile's columns.
const MAX_SPLITS: u32 = 8;
/// The workgroups that a multiprocessor has the registers to run at once.
const RESIDENT_WORKGROUPS: u32 = 2;
/// Dequantizing a weight costs as much as multiplying it with this many fragments of tokens.
const DEQUANTIZATION_COST: u32 = 4;
/// The reduction of splits costs as much as this many more chunks in every workgroup.
const REDUCTION_COST: u32 = 4;

/// How a GEMM on cooperative matrices divides its work.
#[derive(Clone, Copy)]
pub struct CoopTiling {
    pub matrices: Cooperative,
    pub tile: CoopTile,
    /// The workgroups that share a tile's columns (split-K).
    pub splits: u32,
}

impl CoopTiling {
    /// The tiling with the lowest estimated cost. Of two that cost the same, the earlier tile wins, and then the
    /// one with fewer splits.
    pub fn new(device: &Capabilities, matrices: Cooperative, shape: &MatmulShape) -> Self {
        // The experts of an MoE matmul make enough workgroups without splits.
        let max_splits = if shape.routing.is_some() { 1 } else { MAX_SPLITS };
        let mut candidates = Vec::new();
        for &tile in TILES {
            for splits in 1..=max_splits {
                candidates.push(Self { matrices, tile, splits });
            }
        }
        candidates.retain(|tiling| tiling.suits(device, shape));
        let cheapest = candidates.into_iter().min_by_key(|tiling| tiling.cost(device, shape));
        cheapest.unwrap_or(Self { matrices, tile: FALLBACK_TILE, splits: 1 })
    }

    /// Whether the tiling is within the device's limits, is no taller than the step, and has no needless split.
    fn suits(self, device: &Capabilities, shape: &MatmulShape) -> bool {
        let steps = shape.chunks.div_ceil(self.tile.step);
        let rows = u64::from(shape.token_tiles(self.tokens())) * u64::from(self.tokens());
        let activation_bytes = rows * u64::from(2 * CHUNK * steps * self.tile.step);
        // Splits are for filling the GPU. That also bounds the memory for their partial sums.
        let has_useful_splits = (self.splits - 1) * steps.div_ceil(self.splits) < steps
            && (self.splits == 1 || self.waves(device, shape) == 1);
        self.tile.workgroup_bytes(self.matrices.side) <= device.workgroup_memory
            && activation_bytes <= device.binding
            && self.tokens() <= shape.tokens.max(self.matrices.side)
            && has_useful_splits
    }

    /// How many times the workgroups fill the GPU.
    fn waves(self, device: &Capabilities, shape: &MatmulShape) -> u64 {
        let token_tiles = match shape.routing {
            Some(routing) => routing.expected_tiles(shape.tokens, self.tokens()),
            None => shape.token_tiles(self.tokens()),
        };
        let tiles = u64::from(token_tiles) * u64::from(shape.outputs.div_ceil(self.outputs(shape)));
        let wave = u64::from(RESIDENT_WORKGROUPS * device.compute_units);
        (tiles * u64::from(self.splits)).div_ceil(wave)
    }

    /// An estimate of the GEMM's time, in no particular unit. A wave takes as long as one workgroup's multiplications.
    fn cost(self, device: &Capabilities, shape: &MatmulShape) -> u64 {
        let mut chunks = shape.chunks.div_ceil(self.tile.step).div_ceil(self.splits) * self.tile.step;
        if self.splits > 1 {
            chunks += REDUCTION_COST;
        }
        let token_fragments = self.tokens() / self.matrices.side + DEQUANTIZATION_COST;
        self.waves(device, shape) * u64::from(chunks) * u64::from(self.tile.row_fragments * token_fragments)
    }

    /// The tokens of a workgroup's tile.
    pub fn tokens(self) -> u32 {
        self.tile.tokens(self.matrices.side)
    }

    /// The weight rows of a workgroup's tile.
    pub fn rows(self) -> u32 {
        self.tile.rows(self.matrices.side)
    }

    /// The outputs of a workgroup's tile.
    pub fn outputs(self, shape: &MatmulShape) -> u32 {
        self.rows() / shape.matrices
    }

    /// The order in which the kernel reads its activations.
    pub fn fragment_order(self) -> FragmentOrder {
        let CoopTile { step, stages, .. } = self.tile;
        FragmentOrder { side: self.matrices.side, tile_tokens: self.tokens(), step, stages }
    }
}
