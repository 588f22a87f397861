//! How the mat-vec divides its work.

use weftline_shaders::params;

use super::tiling::{Product, Tiling};
use crate::capabilities::Capabilities;
use crate::lower::BUSY;
use crate::rules::{Encoding, Kernel};

/// The most rows that share one reading of the weights.
const TILE_ROWS: u32 = 8;
/// The most words of weights that a thread has in flight.
const WORDS: u32 = 64;
/// The most batches of results that a workgroup makes.
const BATCHES: u32 = 8;
/// Several rows of more chunks are slower to prepare in each workgroup than to stage.
const PREPARED_CHUNKS: u32 = 128;
/// About as many workgroups as run at once on the largest GPUs: of 512 threads, and of 128 that hold their inputs.
const LARGE_GROUPS: u32 = 3 * BUSY;
const HOLDING_GROUPS: u32 = 4 * BUSY;

/// A workgroup of `threads`, in teams of `lanes` that each make `per` results of `rows` rows, `batches` times.
#[derive(Clone, Copy)]
struct Teams {
    threads: u32,
    lanes: u32,
    per: u32,
    rows: u32,
    batches: u32,
}

impl Teams {
    /// A team has at least `least_lanes`.
    fn new(device: &Capabilities, product: &Product, least_lanes: u32) -> Self {
        let &Product { chunks, outputs, matrices, .. } = product;
        let rows = if product.routing.is_some() { 1 } else { product.rows.min(TILE_ROWS) };
        // A team of 32 reads two weight rows. A small matrix is spread thinner, so that enough loads are in flight.
        let weight_rows =
            outputs.saturating_mul(matrices * product.routing.map_or(1, |routing| routing.chosen));
        let is_small = |lanes: u32| weight_rows / 2 < 768 * BUSY / lanes;
        let lanes = chunks.next_power_of_two().clamp(8, if is_small(32) || rows > 1 { 64 } else { 32 });
        let per = if matrices == 2 || (is_small(lanes) && rows == 1) { 1 } else { 2 };
        // A long input takes more threads to prepare.
        let is_long = chunks > 128 || (chunks == 128 && is_small(32));
        let threads = if rows > 1 {
            128
        } else if is_long {
            device.threads.min(512)
        } else {
            256
        };
        // Each result of a tile needs a thread to finish it.
        let mut teams =
            Self { threads, lanes: lanes.max(rows * per).max(least_lanes), per, rows, batches: 1 };
        // A grid has a limit too.
        while outputs.div_ceil(teams.outputs()) > 32_768 && teams.per < teams.lanes / rows {
            teams.per *= 2;
        }
        while teams.sum_bytes(product) > device.workgroup_memory {
            teams.threads /= 2;
            teams.lanes = teams.lanes.min(teams.threads);
        }
        teams
    }

    /// Few large workgroups with short tiles, in which it is cheap to prepare several int8 rows. The weights are read
    /// again for each tile of rows, but by neighbouring workgroups, and so from the GPU's cache.
    fn few_and_large(device: &Capabilities, product: &Product) -> Option<Self> {
        let threads = device.threads.min(512);
        let lanes = product.chunks.next_power_of_two().clamp(8, 32);
        let short = Self { threads, lanes, per: 2 / product.matrices, rows: 2, batches: 1 };
        if product.chunks > PREPARED_CHUNKS || !short.loads_whole_rows(product) {
            return None;
        }
        if short.groups(product) <= LARGE_GROUPS {
            return Some(short);
        }
        let taller = Self { rows: product.rows.min(4), ..short };
        let batches = taller.groups(product).div_ceil(BUSY);
        (batches <= BATCHES).then_some(Self { batches, ..taller })
    }

    /// If a thread has only one chunk of each staged row, it can hold those in registers for several batches.
    fn holding_inputs(self, product: &Product) -> Self {
        let can_hold = self.rows > 1 && product.chunks <= self.lanes;
        let batches = if can_hold { (self.groups(product) / HOLDING_GROUPS).clamp(1, BATCHES) } else { 1 };
        Self { batches, ..self }
    }

    /// The results of a row in one batch.
    fn outputs(self) -> u32 {
        self.threads / self.lanes * self.per
    }

    fn groups(self, product: &Product) -> u32 {
        product.outputs.div_ceil(self.batches * self.outputs()).saturating_mul(product.row_tiles(self.rows))
    }

    /// The chunks of each weight row that a thread has in flight.
    fn unroll(self, product: &Product) -> u32 {
        (WORDS / (product.bits * product.matrices * self.per)).clamp(1, product.chunks.div_ceil(self.lanes))
    }

    fn loads_whole_rows(self, product: &Product) -> bool {
        self.unroll(product) * self.lanes >= product.chunks
    }

    /// The bytes of workgroup memory in which sums meet.
    fn sum_bytes(self, product: &Product) -> u32 {
        4 * self.rows * product.matrices * self.outputs() * (self.lanes + 1)
    }

    /// The length of a plane of the prepared rows. The pieces of a chunk must fall in different banks.
    fn pitch(self, product: &Product, encoding: Encoding) -> u32 {
        let chunks = self.rows * product.chunks;
        if encoding == Encoding::Int8 { chunks.next_multiple_of(8) + 4 } else { chunks | 1 }
    }

    /// Whether a workgroup has the memory to prepare its own rows of the input.
    fn can_prepare(self, device: &Capabilities, product: &Product, encoding: Encoding, pools: bool) -> bool {
        let chunks = self.rows * product.chunks;
        let pitch = self.pitch(product, encoding);
        let input = match encoding {
            Encoding::Int8 => 32 * pitch + 4 * (8 * chunks).next_multiple_of(self.threads) + 4 * chunks,
            _ => 128 * pitch,
        };
        // A norm takes a word for each thread, and so do pooled sums.
        let others = 4 * self.threads * (1 + u32::from(pools)) + 64 * (self.rows + 1);
        self.sum_bytes(product) + input + others <= device.workgroup_memory
    }
}

impl Tiling {
    pub(super) fn matvec(device: &Capabilities, kernel: Kernel, product: &Product) -> Self {
        let encoding = kernel.encoding();
        let is_int8 = kernel.encoding() == Encoding::Int8;
        let subgroup = device.subgroup.filter(|_| matches!(kernel, Kernel::MatVecSubgroup(_)));
        let usual = Teams::new(device, product, subgroup.map_or(1, u32::next_power_of_two));
        // Every workgroup would repeat the preparation, so with very many a dispatch of its own is cheaper.
        let preparing = match product.rows {
            1 => Some(usual).filter(|teams| teams.groups(product) <= 16 * BUSY),
            2..=TILE_ROWS if is_int8 && product.routing.is_none() => Teams::few_and_large(device, product),
            _ => None,
        };
        let preparing =
            preparing.filter(|teams| teams.can_prepare(device, product, encoding, subgroup.is_some()));
        let teams = preparing.unwrap_or(if is_int8 { usual.holding_inputs(product) } else { usual });

        let Teams { threads, lanes, per, rows, batches } = teams;
        let prepares_input = preparing.is_some();
        debug_assert!(batches == 1 || teams.loads_whole_rows(product));
        let params = params! {
            threads, lanes, per, rows, batches, matrices: product.matrices, holds: batches > 1 && !prepares_input,
            unroll: teams.unroll(product), pitch: teams.pitch(product, encoding),
            subgroups: subgroup.is_some(), browser: cfg!(target_arch = "wasm32"),
        };
        Self { file: "matvec", params, rows, outputs: batches * teams.outputs(), prepares_input }
    }
}
