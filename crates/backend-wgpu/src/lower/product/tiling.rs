//! How each product's kernel divides its work, from the shape and the device's limits alone.

use weftline_shaders::{Params, params};

use super::experts::Routing;
use crate::capabilities::{Capabilities, Cooperative};
use crate::lower::BUSY;
use crate::rules::Kernel;

/// The shape of one dispatch of products.
pub struct Product {
    pub rows: u32,
    pub chunks: u32,
    /// The results of a row, or of one of its experts.
    pub outputs: u32,
    /// 2 if one matrix gates another.
    pub matrices: u32,
    /// Of a weight, in the widest format.
    pub bits: u32,
    pub routing: Option<Routing>,
}

impl Product {
    /// The workgroups along the rows, each with up to `tile_rows` of them.
    pub fn row_tiles(&self, tile_rows: u32) -> u32 {
        self.routing.map_or(self.rows.div_ceil(tile_rows), |routing| routing.tiles(self.rows, tile_rows))
    }
}

/// A product's kernel, and the tile of each workgroup.
pub struct Tiling {
    pub file: &'static str,
    pub params: Params,
    pub rows: u32,
    pub outputs: u32,
    /// Whether the kernel prepares its input itself, rather than read a staged one.
    pub prepares_input: bool,
}

impl Tiling {
    pub fn new(device: &Capabilities, kernel: Kernel, product: &Product) -> Self {
        match (kernel, device.cooperative) {
            _ if kernel.is_matvec() => Self::matvec(device, kernel, product),
            (Kernel::MatMulCoop, Some(cooperative)) => Self::cooperative(device, cooperative, product),
            _ => Self { file: "matmul", params: params! {}, rows: 32, outputs: 64, prepares_input: false },
        }
    }

    fn cooperative(
        device: &Capabilities,
        Cooperative { side, subgroup, wide }: Cooperative,
        product: &Product,
    ) -> Self {
        // Largest first: the subgroups along rows, results and columns, a subgroup's fragments, the chunks of a step.
        const SHAPES: [[u32; 6]; 6] = [
            [2, 4, 1, 4, 2, 2],
            [1, 2, 2, 4, 2, 2],
            [1, 2, 4, 2, 2, 4],
            [1, 1, 8, 2, 2, 8],
            [1, 1, 8, 2, 1, 8],
            [1, 1, 8, 1, 1, 8],
        ];
        // Every expert has tiles of its own, so there are many, and short ones stay wide.
        const EXPERT_SHAPES: [[u32; 6]; 4] =
            [SHAPES[0], [2, 4, 1, 2, 2, 2], [1, 8, 1, 2, 1, 2], [1, 8, 1, 1, 1, 2]];
        // Most experts should fit in one tile.
        let (shapes, most_rows) = match product.routing {
            Some(routing) => (&EXPERT_SHAPES[..], 2 * routing.share(product.rows)),
            None => (&SHAPES[..], product.rows),
        };
        let tile = |[row_blocks, output_blocks, _, row_fragments, output_fragments, _]: [u32; 6]| {
            (row_blocks * row_fragments * side, output_blocks * output_fragments * side)
        };
        let suits = |shape: &[u32; 6]| {
            let (rows, outputs) = tile(*shape);
            let [row_blocks, output_blocks, parts, _, _, step] = *shape;
            let floats = row_blocks * output_blocks * parts * side * side + outputs;
            let memory = 16 * (rows + outputs) * (4 * step + 1) + 4 * floats;
            let groups = product.row_tiles(rows) * product.outputs.div_ceil(outputs);
            memory <= device.workgroup_memory && rows <= most_rows && groups >= BUSY
        };
        let shape = shapes.iter().copied().find(suits).unwrap_or(shapes[shapes.len() - 1]);
        let (rows, outputs) = tile(shape);
        let [row_blocks, output_blocks, parts, row_fragments, output_fragments, step] = shape;
        let threads = row_blocks * output_blocks * parts * subgroup;
        let params = params! { threads, side, wide, row_blocks, output_blocks, parts, row_fragments, output_fragments, step };
        Self { file: "matmul_coop", params, rows, outputs, prepares_input: false }
    }
}
