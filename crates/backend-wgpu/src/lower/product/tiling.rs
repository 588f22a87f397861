//! How each product's kernel divides its work, from the shape and the device's limits alone.

use weftline_shaders::{Params, params};

use crate::capabilities::{Capabilities, Cooperative};
use crate::lower::BUSY;
use crate::rules::{Encoding, Kernel};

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
    /// The experts of a row.
    pub chosen: Option<u32>,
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
            (Kernel::MatVec(encoding), _) => Self::matvec(device, encoding, product),
            (Kernel::MatMulCoop, Some(cooperative)) => Self::cooperative(device, cooperative, product),
            _ => Self { file: "matmul", params: params! {}, rows: 32, outputs: 64, prepares_input: false },
        }
    }

    /// Workgroups that run together should share weights, which are the larger input of a tiled product.
    pub fn grid(&self, output_tiles: u32, rows: u32) -> [u32; 3] {
        let row_tiles = rows.div_ceil(self.rows);
        if self.file == "matvec" { [output_tiles, row_tiles, 1] } else { [row_tiles, output_tiles, 1] }
    }

    fn matvec(device: &Capabilities, encoding: Encoding, product: &Product) -> Self {
        let &Product { chunks, outputs, matrices, bits, .. } = product;
        let rows = if product.chosen.is_some() { 1 } else { product.rows.min(8) };
        // A team of 32 reads two weight rows. A small matrix is spread thinner, so that enough loads are in flight.
        let weight_rows = outputs.saturating_mul(matrices * product.chosen.unwrap_or(1));
        let is_small = |lanes: u32| weight_rows / 2 < 768 * BUSY / lanes;
        let mut lanes = chunks.next_power_of_two().clamp(8, if is_small(32) || rows > 1 { 64 } else { 32 });
        let mut per = if matrices == 2 || (is_small(lanes) && rows == 1) { 1 } else { 2 };
        // Each result of a tile needs a thread to finish it.
        lanes = lanes.max(rows * per);
        // A long input takes more threads to prepare.
        let is_long = chunks > 128 || (chunks == 128 && is_small(32));
        let mut threads = if rows > 1 {
            128
        } else if is_long {
            device.threads.min(512)
        } else {
            256
        };
        // A grid has a limit too.
        while outputs.div_ceil(threads / lanes * per) > 32_768 && per < lanes / rows {
            per *= 2;
        }
        let sums = |threads: u32, lanes: u32| 4 * rows * matrices * per * (threads + threads / lanes);
        while sums(threads, lanes) > device.workgroup_memory {
            threads /= 2;
            lanes = lanes.min(threads);
        }
        // Up to 64 words of weights are in flight in each thread.
        let unroll = (64 / (bits * matrices * per)).clamp(1, chunks.div_ceil(lanes));
        let tile = threads / lanes * per;

        // Eight quads of a chunk must fall in different banks.
        let (pitch, input) = match encoding {
            Encoding::Int8 => {
                let pitch = chunks.next_multiple_of(8) + 4;
                (pitch, 32 * pitch + 4 * (8 * chunks).next_multiple_of(threads) + 4 * chunks)
            }
            _ => (chunks | 1, 128 * (chunks | 1)),
        };
        let fits = sums(threads, lanes) + input + 4 * (threads + 16) + 64 <= device.workgroup_memory;
        let groups = outputs.div_ceil(tile) * product.chosen.unwrap_or(1);
        // Every workgroup would repeat the preparation, so with very many a dispatch of its own is cheaper.
        let prepares_input = product.rows == 1 && fits && groups <= 16 * BUSY;
        let params = params! { threads, lanes, per, rows, matrices, unroll, pitch };
        Self { file: "matvec", params, rows, outputs: tile, prepares_input }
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
        let tile = |[row_blocks, output_blocks, _, row_fragments, output_fragments, _]: [u32; 6]| {
            (row_blocks * row_fragments * side, output_blocks * output_fragments * side)
        };
        let suits = |shape: &[u32; 6]| {
            let ((rows, outputs), [row_blocks, output_blocks, parts, _, _, step]) = (tile(*shape), *shape);
            let memory =
                16 * (rows + outputs) * (4 * step + 1) + 4 * row_blocks * output_blocks * parts * side * side;
            let groups = product.rows.div_ceil(rows) * product.outputs.div_ceil(outputs);
            memory <= device.workgroup_memory && rows <= product.rows && groups >= BUSY
        };
        let shape = SHAPES.into_iter().find(suits).unwrap_or(SHAPES[SHAPES.len() - 1]);
        let ((rows, outputs), [row_blocks, output_blocks, parts, row_fragments, output_fragments, step]) =
            (tile(shape), shape);
        let threads = row_blocks * output_blocks * parts * subgroup;
        let params = params! { threads, side, wide, row_blocks, output_blocks, parts, row_fragments, output_fragments, step };
        Self { file: "matmul_coop", params, rows, outputs, prepares_input: false }
    }
}
