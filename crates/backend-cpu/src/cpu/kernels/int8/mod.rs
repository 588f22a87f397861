//! Quantized weights times inputs that are rounded to int8: the choice of tile, and what it fetches.

mod rounded;
mod run;
mod tile;

pub use self::rounded::{Rounded, round};
use self::run::{Packed, Unpacked};
use super::AHEAD;
use crate::cpu::layout::{Layout, QUANTIZED};
use crate::cpu::simd::{Bytes, Simd};

/// From this many rows on, narrow codes are unpacked ahead where the instruction set gains by it.
const MANY: usize = 32;

/// The rows of a product's input that meet one panel.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub rounded: &'a [Rounded],
    /// The length of a row.
    pub runs: usize,
    pub indices: &'a [u32],
}

impl<'a> Rows<'a> {
    /// `T` rows from `first` on, each from the run `start` on. A tile that is not full repeats its last row.
    #[inline(always)]
    fn tile<const T: usize>(&self, first: usize, start: usize) -> [&'a [Rounded]; T] {
        let index = |t: usize| self.indices[(first + t).min(self.indices.len() - 1)] as usize;
        std::array::from_fn(|t| &self.rounded[index(t) * self.runs + start..])
    }
}

/// Adds the products of a panel of format `F` with each of `rows`, a panel's width each, to `sums`.
/// The result does not depend on how many rows there are.
pub fn accumulate<S: Simd, const F: usize>(
    s: S,
    panel: &[u8],
    rows: Rows,
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    if const { S::UNPACKS_AHEAD && matches!(Layout::of::<S>(QUANTIZED[F]).bytes, Bytes::Narrow) }
        && rows.indices.len() >= MANY
    {
        // Dots that are finished after every other quad need twice the registers.
        return if const { Layout::of::<S>(QUANTIZED[F]).ends_dots::<S>(1) } {
            unpacked::<S, F, 2>(s, panel, rows, sums, scratch)
        } else {
            unpacked::<S, F, 4>(s, panel, rows, sums, scratch)
        };
    }
    // A lone tile fetches just ahead of itself. Several take turns at fetching the next panel.
    let tiles = rows.indices.len().div_ceil(S::TILE);
    let lines = panel.len().div_ceil(64 * rows.runs * tiles);
    let next = panel.as_ptr().wrapping_add(if tiles == 1 { AHEAD } else { panel.len() });
    for tile in 0..tiles {
        let first = tile * S::TILE;
        let next = next.wrapping_add((tile * rows.runs * lines * 64).min(panel.len()));
        let fetch = (next, lines);
        let sums = &mut sums[first * S::PANEL..];
        match rows.indices.len() - first {
            5.. if const { S::TILE >= 8 } => packed::<S, F, 8>(s, panel, rows.tile(first, 0), fetch, sums),
            3.. if const { S::TILE >= 4 } => packed::<S, F, 4>(s, panel, rows.tile(first, 0), fetch, sums),
            2 if const { S::TILE >= 4 } => packed::<S, F, 2>(s, panel, rows.tile(first, 0), fetch, sums),
            _ => packed::<S, F, 1>(s, panel, rows.tile(first, 0), fetch, sums),
        }
    }
}

/// One tile, straight from the panel. It fetches `lines` cache lines for each run, from `next` on.
fn packed<S: Simd, const F: usize, const T: usize>(
    s: S,
    panel: &[u8],
    rows: [&[Rounded]; T],
    (next, lines): (*const u8, usize),
    sums: &mut [f32],
) {
    vectorized!(s, {
        let layout = const { &Layout::of::<S>(QUANTIZED[F]) };
        let run_bytes = layout.size * S::PANEL / layout.runs;
        let runs = panel.len() / (layout.size * S::PANEL) * layout.runs;
        tile::accumulate::<S, F, T, _>(
            s,
            runs,
            #[inline(always)]
            |index| {
                for line in 0..lines {
                    s.prefetch(next.wrapping_add(index * run_bytes.min(64 * lines) + 64 * line));
                }
                Packed::of::<S>(layout, panel, index)
            },
            rows,
            sums,
        );
    });
}

/// Unpacks as many runs at a time as `scratch` holds. The tiles share the fetching of the next panel.
fn unpacked<S: Simd, const F: usize, const T: usize>(
    s: S,
    panel: &[u8],
    rows: Rows,
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    vectorized!(s, {
        let layout = const { &Layout::of::<S>(QUANTIZED[F]) };
        let floats = Unpacked::floats::<S>();
        let depth = scratch.len() / floats;
        let count = rows.indices.len();
        let pace = panel.len().div_ceil(rows.runs * count.div_ceil(T));
        let mut next = panel.as_ptr().wrapping_add(panel.len());
        for start in (0..rows.runs).step_by(depth) {
            let runs = depth.min(rows.runs - start);
            let scratch = &mut scratch[..runs * floats];
            for (out, index) in scratch.chunks_exact_mut(floats).zip(start..) {
                Unpacked::write(s, layout, Packed::of::<S>(layout, panel, index), out);
            }
            for first in (0..count).step_by(T) {
                tile::accumulate::<S, F, T, _>(
                    s,
                    runs,
                    #[inline(always)]
                    |index| {
                        s.prefetch(next.wrapping_add(index * pace));
                        Unpacked(&scratch[index * floats..][..floats])
                    },
                    rows.tile(first, start),
                    &mut sums[first * S::PANEL..],
                );
                next = next.wrapping_add(runs * pace);
            }
        }
    });
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::cpu::layout::{RUN, panel_bytes, specialize};
    use crate::cpu::simd::Avx2;

    #[test]
    fn many_rows_give_the_bits_that_each_gives_alone() {
        let Some(s) = Avx2::detect() else { return };
        let count = MANY + 3;
        let runs = 16;
        let x: Vec<_> = (0..count * runs * RUN).map(|i| (i as f32).sin()).collect();
        let mut rounded = vec![Rounded::zeroed(); count * runs];
        round(&x, &mut rounded);
        let indices: Vec<_> = (0..count as u32).rev().collect();
        for &format in QUANTIZED {
            // Without the top bit of its exponent, every scale is finite.
            let byte = |i: usize| (i * i / 7) as u8 & 0xbf;
            let panel: Vec<_> = (0..panel_bytes::<Avx2>(format, runs * RUN)).map(byte).collect();
            let products = |indices: &[u32]| {
                let rows = Rows { rounded: &rounded, runs, indices };
                let mut sums = vec![0.0; indices.len().next_multiple_of(Avx2::TILE) * Avx2::PANEL];
                let scratch = &mut vec![0.0; 5 * Unpacked::floats::<Avx2>()];
                specialize!(format, F => accumulate::<_, F>(s, &panel, rows, &mut sums, scratch));
                sums[..indices.len() * Avx2::PANEL].to_vec()
            };
            assert_eq!(
                products(&indices),
                indices.chunks(1).flat_map(products).collect::<Vec<_>>(),
                "{format}"
            );
        }
    }
}
