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

/// A workgroup of `threads`, in teams of `lanes` that each make `per` results of `rows` rows.
#[derive(Clone, Copy)]
struct Teams {
    threads: u32,
    lanes: u32,
    per: u32,
    rows: u32,
}

impl Teams {
    fn outputs(self) -> u32 {
        self.threads / self.lanes * self.per
    }

    /// The bytes of workgroup memory in which sums meet.
    fn memory(self, product: &Product) -> u32 {
        4 * self.rows * product.matrices * self.outputs() * (self.lanes + 1)
    }

    /// A team has at least `least_lanes`.
    fn new(device: &Capabilities, product: &Product, least_lanes: u32) -> Self {
        let &Product { chunks, outputs, matrices, .. } = product;
        let rows = if product.chosen.is_some() { 1 } else { product.rows.min(TILE_ROWS) };
        // A team of 32 reads two weight rows. A small matrix is spread thinner, so that enough loads are in flight.
        let weight_rows = outputs.saturating_mul(matrices * product.chosen.unwrap_or(1));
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
        let mut teams = Self { threads, lanes: lanes.max(rows * per).max(least_lanes), per, rows };
        // A grid has a limit too.
        while outputs.div_ceil(teams.outputs()) > 32_768 && teams.per < teams.lanes / rows {
            teams.per *= 2;
        }
        while teams.memory(product) > device.workgroup_memory {
            teams.threads /= 2;
            teams.lanes = teams.lanes.min(teams.threads);
        }
        teams
    }
}

/// The length of a plane of a prepared row. The pieces of a chunk must fall in different banks.
fn pitch(encoding: Encoding, chunks: u32) -> u32 {
    if encoding == Encoding::Int8 { chunks.next_multiple_of(8) + 4 } else { chunks | 1 }
}

/// Whether each workgroup should prepare the one row of the input itself.
fn prepares_one_row(
    device: &Capabilities,
    encoding: Encoding,
    product: &Product,
    teams: Teams,
    pools: bool,
) -> bool {
    let (chunks, threads) = (product.chunks, teams.threads);
    let input = match encoding {
        Encoding::Int8 => {
            32 * pitch(encoding, chunks) + 4 * (8 * chunks).next_multiple_of(threads) + 4 * chunks
        }
        _ => 128 * pitch(encoding, chunks),
    };
    // A norm takes a word for each thread, and so do pooled sums.
    let others = 4 * threads * (1 + u32::from(pools)) + 128;
    let fits = teams.memory(product) + input + others <= device.workgroup_memory;
    let groups = product.outputs.div_ceil(teams.outputs()) * product.chosen.unwrap_or(1);
    // Every workgroup would repeat the preparation, so with very many a dispatch of its own is cheaper.
    product.rows == 1 && fits && groups <= 16 * BUSY
}

impl Tiling {
    pub(super) fn matvec(device: &Capabilities, kernel: Kernel, product: &Product) -> Self {
        let (&Product { chunks, matrices, bits, .. }, encoding) = (product, kernel.encoding());
        let subgroup = device.subgroup.filter(|_| matches!(kernel, Kernel::MatVecSubgroup(_)));
        let teams = Teams::new(device, product, subgroup.map_or(1, u32::next_power_of_two));
        let prepares_input = prepares_one_row(device, encoding, product, teams, subgroup.is_some());
        let Teams { threads, lanes, per, rows } = teams;
        let params = params! {
            threads, lanes, per, rows, matrices, pitch: pitch(encoding, chunks),
            unroll: (WORDS / (bits * matrices * per)).clamp(1, chunks.div_ceil(lanes)),
            subgroups: subgroup.is_some(), browser: cfg!(target_arch = "wasm32"),
        };
        Self { file: "matvec", params, rows, outputs: teams.outputs(), prepares_input }
    }
}
