//! How each kernel divides its work, from the shape and the device's limits alone.

use weftline_kernels::Cache;
use weftline_shaders::{Params, params};

use crate::capabilities::{Capabilities, Cooperative};
use crate::rules::{Encoding, Kernel};

/// About as many workgroups as the largest GPUs run at once. A small GPU loses little by having too many.
const BUSY: u32 = 128;

fn tune(name: &str, default: u32) -> u32 {
    std::env::var(format!("T_{name}")).ok().and_then(|text| text.parse().ok()).unwrap_or(default)
}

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
        let mut threads = tune("THREADS", if rows == 1 { 256 } else { 128 });
        let mut per = tune("STREAMS", if rows == 1 { 2 } else { 4 }).max(matrices) / matrices;
        let mut lanes = tune("LANES", chunks.next_power_of_two().clamp(8, 32)).max(rows * per).min(threads);
        while outputs.div_ceil(threads / lanes * per) > 32_768 && per < lanes / rows {
            per *= 2;
        }
        let sums = |threads: u32, lanes: u32| 4 * rows * matrices * per * (threads + threads / lanes);
        while sums(threads, lanes) > device.workgroup_memory {
            threads /= 2;
            lanes = lanes.min(threads);
        }
        let unroll = (tune("INFLIGHT", 64) / (bits * matrices * per)).clamp(1, chunks.div_ceil(lanes));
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
        let prepares_input = product.rows == 1 && fits && groups <= tune("INLINE", 16 * BUSY);
        let params = params! { threads, lanes, per, rows, matrices, unroll, pitch };
        Self { file: "matvec", params, rows, outputs: tile, prepares_input }
    }

    fn cooperative(
        device: &Capabilities,
        Cooperative { side, subgroup }: Cooperative,
        product: &Product,
    ) -> Self {
        // Largest first: the subgroups along rows, results and columns, a subgroup's fragments, the chunks of a step.
        const SHAPES: [[u32; 6]; 7] = [
            [2, 4, 1, 4, 2, 2],
            [2, 2, 1, 4, 2, 2],
            [2, 2, 1, 2, 2, 2],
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
            memory <= device.workgroup_memory && rows <= product.rows && groups >= tune("BUSY", BUSY)
        };
        let mut shape = SHAPES.into_iter().find(suits).unwrap_or(SHAPES[SHAPES.len() - 1]);
        if let Ok(text) = std::env::var("T_COOP") {
            shape = std::array::from_fn(|i| text.as_bytes()[i] as u32 - 48);
        }
        let ((rows, outputs), [row_blocks, output_blocks, parts, row_fragments, output_fragments, step]) =
            (tile(shape), shape);
        let threads = row_blocks * output_blocks * parts * subgroup;
        let params = params! { threads, side, row_blocks, output_blocks, parts, row_fragments, output_fragments, step };
        Self { file: "matmul_coop", params, rows, outputs, prepares_input: false }
    }
}

/// The parameters of `attention_split.wgsl`.
pub struct SplitTiling {
    pub threads: u32,
    pub heads: u32,
    pub tile: u32,
    pub across: u32,
    pub splits: u32,
}

impl SplitTiling {
    pub fn new(device: &Capabilities, cache: &Cache, query_heads: u32, rows: u32, depth: u32) -> Self {
        let threads = tune("ATHREADS", 256);
        let across = (cache.head_size / 8).next_power_of_two().max(8);
        let tile = 8 * threads / across;
        let tiles = depth.div_ceil(tile);
        // A second dispatch costs about as much as two tiles.
        let most_splits = if tiles <= tune("SINGLE", 2) { 1 } else { tiles.next_power_of_two().min(64) };

        // More heads in a workgroup read the cache less often, but leave fewer workgroups.
        let fits = |heads: u32| {
            4 * ((heads + 2) * cache.head_size + 8 * threads + (heads + 1) * threads / across) + 64
                <= device.workgroup_memory
        };
        let busy = tune("ABUSY", 2 * BUSY);
        let suits = |&heads: &u32| {
            (query_heads / cache.heads).is_multiple_of(heads)
                && fits(heads)
                && rows * query_heads / heads * most_splits >= busy
        };
        let heads = (2..=tune("AHEADS", 4)).rev().find(suits).unwrap_or(1);
        let splits = (busy / (rows * query_heads / heads)).next_power_of_two().min(most_splits);
        Self { threads, heads, tile, across, splits }
    }
}
