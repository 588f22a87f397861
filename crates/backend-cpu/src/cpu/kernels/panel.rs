//! One panel of any format against a list of input rows: the choice of kernel and tile.

use bytemuck::cast_slice;
use half::{bf16, f16};
use weftline_kernels::Format;

use super::Table;
use super::float::{self, Lines};
use super::int8::{self, Rounded};
use crate::cpu::layout::{RUN, specialize};
use crate::cpu::simd::{Element, MAX_LANES, Simd};
use crate::cpu::weights::Matrix;

/// The columns that are decoded to f32 at a time, which stay in the first-level cache.
const DEPTH: usize = 128;

/// Up to this many rows, as in a batch or a run of drafts, converting float weights in registers for each tile
/// is cheaper than storing them.
const FEW: usize = 16;

/// The floats of scratch space that decoding needs.
pub const DECODED: usize = DEPTH * 2 * MAX_LANES;

/// The inputs of a product.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub exact: Table<'a>,
    /// The same rows, where quantized weights are to use them.
    pub rounded: Option<&'a [Rounded]>,
}

/// Writes the products of a panel with each of the input rows `rows`, a panel's width each, into `sums`.
/// That must have room for the rows rounded up to a whole tile.
pub fn multiply<S: Simd>(
    s: S,
    matrix: Matrix,
    index: usize,
    inputs: Inputs,
    rows: &[u32],
    sums: &mut [f32],
    decoded: &mut [f32],
) {
    let panel = matrix.panel(index);
    sums[..rows.len() * S::PANEL].fill(0.0);
    if let Some(rounded) = inputs.rounded.filter(|_| matrix.format.coding().is_some()) {
        let rows = int8::Rows { rounded, runs: matrix.columns / RUN, indices: rows };
        return specialize!(matrix.format, F => int8::accumulate::<S, F>(s, panel, rows, sums, decoded));
    }
    let count = rows.len();
    let row = |r: usize| inputs.exact.row(rows[r] as usize);
    match matrix.format {
        Format::F16 if count <= FEW => as_stored::<S, f16>(s, panel, count, row, sums),
        Format::BF16 if count <= FEW => as_stored::<S, bf16>(s, panel, count, row, sums),
        Format::F32 if count <= FEW => as_stored::<S, f32>(s, panel, count, row, sums),
        _ => {
            for start in (0..matrix.columns).step_by(DEPTH) {
                let decoded = decode(s, matrix, index, start, decoded);
                let lines = Lines { next: decoded.as_ptr().cast(), ..Lines::of_panel::<S>(decoded, count) };
                float::accumulate(s, lines, count, |r| &row(r)[start..], sums, S::PANEL);
            }
        }
    }
}

fn as_stored<'a, S: Simd, E: Element>(
    s: S,
    panel: &[u8],
    count: usize,
    row: impl Fn(usize) -> &'a [f32],
    sums: &mut [f32],
) {
    float::accumulate(s, Lines::<E>::of_panel::<S>(cast_slice(panel), count), count, row, sums, S::PANEL);
}

/// Up to `DEPTH` columns of a panel from `start` on, as an f32 panel in `scratch`.
fn decode<'a, S: Simd>(
    s: S,
    matrix: Matrix,
    index: usize,
    start: usize,
    scratch: &'a mut [f32],
) -> &'a [f32] {
    let panel = matrix.panel(index);
    let first = start * S::PANEL;
    let out = &mut scratch[..DEPTH.min(matrix.columns - start) * S::PANEL];
    match matrix.format {
        Format::F32 => float::widen::<S, f32>(s, &cast_slice(panel)[first..], out),
        Format::F16 => float::widen::<S, f16>(s, &cast_slice(panel)[first..], out),
        Format::BF16 => float::widen::<S, bf16>(s, &cast_slice(panel)[first..], out),
        format => specialize!(format, F => float::decode::<S, F>(s, panel, start, out)),
    }
    out
}

/// Decodes one row of `matrix`.
pub fn read_row<S: Simd>(s: S, matrix: Matrix, row: usize, out: &mut [f32], scratch: &mut [f32]) {
    for (index, out) in out.chunks_mut(DEPTH).enumerate() {
        let columns = decode(s, matrix, row / S::PANEL, index * DEPTH, scratch).chunks_exact(S::PANEL);
        out.iter_mut().zip(columns).for_each(|(out, column)| *out = column[row % S::PANEL]);
    }
}
