//! The int8 GEMM and GEMV: quantized weights times activations that are quantized to int8. This file divides the
//! input rows into tiles for the microkernel, and arranges the prefetching.

mod activations;
mod centred;
pub mod codebook;
mod microkernel;
mod weights;

pub use self::activations::{QuantizedRun, quantize};
use self::weights::{PackedRun, UnpackedRun};
use super::PREFETCH_DISTANCE;
use crate::cpu::packing::{BlockLayout, QUANTIZED};
use crate::cpu::simd::{Simd, WeightBytes};

/// With at least this many input rows, narrow codes are unpacked once for all tiles, if the instruction set gains by
/// that.
const MIN_ROWS_TO_UNPACK: usize = 32;

/// The quantized input rows that are multiplied by one panel.
#[derive(Clone, Copy)]
pub struct QuantizedRows<'a> {
    pub quantized: &'a [QuantizedRun],
    /// The number of runs in a row.
    pub runs: usize,
    /// Which rows of `quantized` to multiply.
    pub indices: &'a [u32],
}

/// What a tile prefetches: it begins at `next`, and moves on by `step` bytes with each run of weights.
#[derive(Clone, Copy)]
struct Prefetch {
    next: *const u8,
    step: usize,
}

impl<'a> QuantizedRows<'a> {
    /// A tile of `T` rows from row `first` on, each from run `start` on. A tile that is not full repeats its last
    /// row.
    #[inline(always)]
    fn tile<const T: usize>(&self, first: usize, start: usize) -> [&'a [QuantizedRun]; T] {
        let index = |t: usize| self.indices[(first + t).min(self.indices.len() - 1)] as usize;
        std::array::from_fn(|t| &self.quantized[index(t) * self.runs + start..])
    }
}

/// Multiplies a panel of the format `QUANTIZED[F]` by each of `rows`, and adds a panel's width of results for each
/// row to `sums`. A row's result does not depend on how many rows there are.
pub fn accumulate<S: Simd, const F: usize>(
    s: S,
    panel: &[u8],
    rows: QuantizedRows,
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    if const { S::UNPACKS_AHEAD && matches!(BlockLayout::of::<S>(QUANTIZED[F]).bytes, WeightBytes::Narrow) }
        && rows.indices.len() >= MIN_ROWS_TO_UNPACK
    {
        return if const { needs_small_tile::<S>(&BlockLayout::of::<S>(QUANTIZED[F])) } {
            multiply_unpacked::<S, F, 2>(s, panel, rows, sums, scratch)
        } else {
            multiply_unpacked::<S, F, 4>(s, panel, rows, sums, scratch)
        };
    }
    // A single tile prefetches just ahead of its reads. Several tiles each prefetch a part of the next panel.
    let tiles = rows.indices.len().div_ceil(S::TILE);
    let step = panel.len().div_ceil(rows.runs * tiles);
    let next = panel.as_ptr().wrapping_add(if tiles == 1 { PREFETCH_DISTANCE } else { panel.len() });
    for tile in 0..tiles {
        let first = tile * S::TILE;
        let prefetch = Prefetch { next: next.wrapping_add(tile * rows.runs * step), step };
        let sums = &mut sums[first * S::PANEL..];
        match rows.indices.len() - first {
            5.. if const { S::TILE >= 8 } => {
                multiply_packed::<S, F, 8>(s, panel, rows.tile(first, 0), prefetch, sums)
            }
            3.. if const { S::TILE >= 4 } => {
                multiply_packed::<S, F, 4>(s, panel, rows.tile(first, 0), prefetch, sums)
            }
            2 if const { S::TILE >= 4 } => {
                multiply_packed::<S, F, 2>(s, panel, rows.tile(first, 0), prefetch, sums)
            }
            _ => multiply_packed::<S, F, 1>(s, panel, rows.tile(first, 0), prefetch, sums),
        }
    }
}

/// Whether dot products must be finished after every second quad, which needs twice the registers.
const fn needs_small_tile<S: Simd>(layout: &BlockLayout) -> bool {
    layout.ends_dots::<S>(1) && !layout.is_centred::<S>()
}

/// Multiplies one tile, unpacking the weights in registers.
fn multiply_packed<S: Simd, const F: usize, const T: usize>(
    s: S,
    panel: &[u8],
    rows: [&[QuantizedRun]; T],
    Prefetch { next, step }: Prefetch,
    sums: &mut [f32],
) {
    vectorized!(s, {
        let layout = const { &BlockLayout::of::<S>(QUANTIZED[F]) };
        let run_bytes = layout.size * S::PANEL / layout.runs;
        let runs = panel.len() / (layout.size * S::PANEL) * layout.runs;
        microkernel::accumulate::<S, F, T, _>(
            s,
            runs,
            #[inline(always)]
            |index| {
                // A constant count needs no loop, which would cost more than prefetching some lines twice.
                for line in 0..run_bytes.div_ceil(64) {
                    s.prefetch(next.wrapping_add(index * step + 64 * line));
                }
                PackedRun::of::<S>(layout, panel, index)
            },
            rows,
            sums,
        );
    });
}

/// Multiplies all the tiles, after unpacking as many runs of weights at a time as `scratch` holds. The tiles share
/// the prefetching of the next panel.
fn multiply_unpacked<S: Simd, const F: usize, const T: usize>(
    s: S,
    panel: &[u8],
    rows: QuantizedRows,
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    vectorized!(s, {
        let layout = const { &BlockLayout::of::<S>(QUANTIZED[F]) };
        let floats = UnpackedRun::floats::<S>();
        let depth = scratch.len() / floats;
        let count = rows.indices.len();
        let prefetch_step = panel.len().div_ceil(rows.runs * count.div_ceil(T));
        let mut next = panel.as_ptr().wrapping_add(panel.len());
        for start in (0..rows.runs).step_by(depth) {
            let runs = depth.min(rows.runs - start);
            let scratch = &mut scratch[..runs * floats];
            for (out, index) in scratch.chunks_exact_mut(floats).zip(start..) {
                UnpackedRun::write(s, layout, PackedRun::of::<S>(layout, panel, index), out);
            }
            for first in (0..count).step_by(T) {
                microkernel::accumulate::<S, F, T, _>(
                    s,
                    runs,
                    #[inline(always)]
                    |index| {
                        s.prefetch(next.wrapping_add(index * prefetch_step));
                        UnpackedRun(&scratch[index * floats..][..floats])
                    },
                    rows.tile(first, start),
                    &mut sums[first * S::PANEL..],
                );
                next = next.wrapping_add(runs * prefetch_step);
            }
        }
    });
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use bytemuck::Zeroable;
    use weftline_gguf::Format;

    use super::*;
    use crate::cpu::packing::{RUN, SPECIALIZED, pack_row, panel_bytes, specialize};
    use crate::cpu::simd::Avx2;

    #[test]
    fn many_rows_give_the_bits_that_each_gives_alone() {
        let Some(s) = Avx2::detect() else { return };
        let count = MIN_ROWS_TO_UNPACK + 3;
        let runs = 16;
        let x: Vec<_> = (0..count * runs * RUN).map(|i| (i as f32).sin()).collect();
        let mut quantized = vec![QuantizedRun::zeroed(); count * runs];
        quantize(&x, &mut quantized);
        let indices: Vec<_> = (0..count as u32).rev().collect();
        for &format in &QUANTIZED[..SPECIALIZED] {
            // Without the top bit of its exponent, every scale is finite.
            let byte = |i: usize| (i * i / 7) as u8 & 0xbf;
            let panel: Vec<_> = (0..panel_bytes::<Avx2>(format, runs * RUN)).map(byte).collect();
            let multiply = |indices: &[u32]| {
                let rows = QuantizedRows { quantized: &quantized, runs, indices };
                let mut sums = vec![0.0; indices.len().next_multiple_of(Avx2::TILE) * Avx2::PANEL];
                let scratch = &mut vec![0.0; 5 * UnpackedRun::floats::<Avx2>()];
                specialize!(format, F => accumulate::<_, F>(s, &panel, rows, &mut sums, scratch));
                sums[..indices.len() * Avx2::PANEL].to_vec()
            };
            assert_eq!(
                multiply(&indices),
                indices.chunks(1).flat_map(multiply).collect::<Vec<_>>(),
                "{format}"
            );
        }
    }

    #[test]
    fn the_extremes_of_six_bit_codes_and_of_inputs_do_not_overflow() {
        let Some(s) = Avx2::detect() else { return };
        for (codes, group_scale) in [(0x00, 0x80), (0x00, 0x7f), (0xff, 0x80), (0xff, 0x7f)] {
            // A block of Q6_K has its codes, its group scales, and then an f16 scale, which is 1 here.
            let stored = [&[codes; 192][..], &[group_scale; 16], &[0x00, 0x3c]].concat();
            let weights = Format::Q6_K.decode(&stored).unwrap();
            let mut panel = vec![0; panel_bytes::<Avx2>(Format::Q6_K, weights.len())];
            pack_row::<Avx2>(Format::Q6_K, &stored, 0, &mut panel);
            for quad in [[127.0; 4], [-127.0; 4], [127.0, 127.0, -127.0, 0.0]] {
                let x = quad.repeat(weights.len() / 4);
                let mut quantized = vec![QuantizedRun::zeroed(); x.len() / RUN];
                quantize(&x, &mut quantized);
                let rows = QuantizedRows { quantized: &quantized, runs: quantized.len(), indices: &[0] };
                let mut sums = [0.0; Avx2::PANEL];
                specialize!(Format::Q6_K, F => accumulate::<_, F>(s, &panel, rows, &mut sums, &mut []));
                let expected: f64 = weights.iter().zip(&x).map(|(&w, &x)| f64::from(w * x)).sum();
                assert_eq!(f64::from(sums[0]), expected, "{codes}, {group_scale}, {quad:?}");
            }
        }
    }
}
