//! GEMM and GEMV for panels of packed weights in any format. This file chooses between the int8 microkernel and
//! the f32 microkernel. A GEMV is the case of one input row.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};
use weftline_kernels::Format;

use super::RowMatrix;
use super::float::{self, FloatPanel};
use super::int8::codebook::CodebookPanel;
use super::int8::{self, QuantizedRun};
use crate::cpu::packing::{RUN, specialize};
use crate::cpu::simd::{Element, MAX_LANES, Simd};
use crate::cpu::weights::PackedMatrix;

/// The number of columns that are dequantized to f32 at a time. They stay in the L1 cache.
const DEPTH: usize = 128;
/// The number of F32 weights, which need no conversion, that are multiplied at a time. Their 24 KiB stay in the L1 cache.
const F32_BLOCK: usize = 6144;

/// The most input rows for which float weights are multiplied in place, as in a decode batch or draft verification.
/// Up to this many rows, converting the weights in registers for each tile is cheaper than storing them as f32.
const MAX_ROWS_IN_PLACE: usize = 16;

/// The floats of scratch space that dequantization needs.
pub const DEQUANTIZED_FLOATS: usize = DEPTH * 2 * MAX_LANES;

/// The most floats that a tile of rows can write beyond the rows that it really has.
pub const TILE_OVERHANG: usize = 8 * 2 * MAX_LANES;

/// The activations of a matmul.
#[derive(Clone, Copy)]
pub struct GemmInputs<'a> {
    pub floats: RowMatrix<'a>,
    /// The same rows in int8, if quantized weights are to use the int8 microkernel.
    pub quantized: Option<&'a [QuantizedRun]>,
}

/// Multiplies some `panels` of `matrix` by each input row that `rows` lists. The results go into `sums`, laid out as
/// `[panel][row][column]`. The last tile of rows may overwrite up to [`TILE_OVERHANG`] floats after them.
pub fn multiply<S: Simd>(
    s: S,
    matrix: PackedMatrix,
    panels: Range<usize>,
    inputs: GemmInputs,
    rows: &[u32],
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    let format = matrix.format;
    let quantized = inputs.quantized.filter(|_| format.coding().is_some());
    let has_codebook = format.codebook_planes().is_some();
    let panel_sums = rows.len() * S::PANEL;
    for (position, index) in panels.enumerate() {
        let sums = &mut sums[position * panel_sums..];
        sums[..panel_sums].fill(0.0);
        let Some(quantized) = quantized else {
            accumulate_floats(s, matrix, index, inputs.floats, rows, sums, scratch);
            continue;
        };
        let panel = matrix.panel(index);
        let rows = int8::QuantizedRows { quantized, runs: matrix.columns / RUN, indices: rows };
        if has_codebook && let Some(panel) = CodebookPanel::new(format, panel) {
            panel.accumulate(s, rows, sums, scratch);
        } else {
            specialize!(format, F => int8::accumulate::<S, F>(s, panel, rows, sums, scratch));
        }
    }
}

/// Multiplies panel `index` of `matrix` by some `rows` of `x` in f32, and adds the results to `sums`.
fn accumulate_floats<S: Simd>(
    s: S,
    matrix: PackedMatrix,
    index: usize,
    x: RowMatrix,
    rows: &[u32],
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    let panel = matrix.panel(index);
    let count = rows.len();
    let row = |r: usize| x.row(rows[r] as usize);
    match matrix.format {
        Format::F16 if count <= MAX_ROWS_IN_PLACE => multiply_in_place::<S, f16>(s, panel, count, row, sums),
        Format::BF16 if count <= MAX_ROWS_IN_PLACE => {
            multiply_in_place::<S, bf16>(s, panel, count, row, sums)
        }
        Format::F32 if count <= MAX_ROWS_IN_PLACE => multiply_in_place::<S, f32>(s, panel, count, row, sums),
        Format::F32 => {
            for (index, weights) in cast_slice(panel).chunks(F32_BLOCK).enumerate() {
                let start = index * F32_BLOCK / S::PANEL;
                float::accumulate_cached(s, weights, count, |r| &row(r)[start..], sums);
            }
        }
        _ => {
            for start in (0..matrix.columns).step_by(DEPTH) {
                let weights = dequantize(s, matrix, index, start, scratch);
                float::accumulate_cached(s, weights, count, |r| &row(r)[start..], sums);
            }
        }
    }
}

/// Multiplies a panel of float weights without storing them as f32 first.
fn multiply_in_place<'a, S: Simd, E: Element>(
    s: S,
    panel: &[u8],
    count: usize,
    row: impl Fn(usize) -> &'a [f32],
    sums: &mut [f32],
) {
    float::accumulate(
        s,
        FloatPanel::<E>::of_panel::<S>(cast_slice(panel), count),
        count,
        row,
        sums,
        S::PANEL,
    );
}

/// Converts up to `DEPTH` columns of a panel, from column `start` on, into an f32 panel in `scratch`.
fn dequantize<'a, S: Simd>(
    s: S,
    matrix: PackedMatrix,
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
        format => match CodebookPanel::new(format, panel) {
            Some(panel) => panel.dequantize(s, start, out),
            None => specialize!(format, F => float::dequantize::<S, F>(s, panel, start, out)),
        },
    }
    out
}

/// Dequantizes one row of `matrix`, as an embedding lookup does.
pub fn dequantize_row<S: Simd>(s: S, matrix: PackedMatrix, row: usize, out: &mut [f32], scratch: &mut [f32]) {
    for (index, out) in out.chunks_mut(DEPTH).enumerate() {
        let columns = dequantize(s, matrix, row / S::PANEL, index * DEPTH, scratch).chunks_exact(S::PANEL);
        out.iter_mut().zip(columns).for_each(|(out, column)| *out = column[row % S::PANEL]);
    }
}
