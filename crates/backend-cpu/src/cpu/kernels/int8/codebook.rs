//! The kernels of the codebook formats (IQ1, IQ2 and IQ3).
//!
//! Looking the entries up costs more than multiplying by them. So even for one input row, a block is first unpacked
//! into the L1 cache, and all formats share the microkernels that read it from there. That also keeps the code small.

use weftline_gguf::{CodebookPlanes, Format};

use super::weights::{UnpackedRun, WeightRun};
use super::{QuantizedRows, microkernel};
use crate::cpu::kernels::PREFETCH_DISTANCE;
use crate::cpu::kernels::float::dequantize_quad;
use crate::cpu::packing::{BlockLayout, QUANTIZED, RUN, SPECIALIZED, specialize};
use crate::cpu::simd::{MAX_LANES, Simd};

/// The runs in a block.
const RUNS: usize = 8;

/// Unpacked, the codebook formats differ only in the size of a group. These indices in [`QUANTIZED`] select the
/// microkernel of each size.
const GROUPS_OF_16: usize = index_with_group(16);
const GROUPS_OF_32: usize = index_with_group(32);

/// The index in [`QUANTIZED`] of the first codebook format whose groups have `group` weights.
const fn index_with_group(group: usize) -> usize {
    let mut index = 0;
    while !matches!(QUANTIZED[index].codebook_planes(), Some(planes) if planes.group == group) {
        index += 1;
    }
    index
}

/// A packed panel of a codebook format.
pub struct CodebookPanel<'a> {
    format: Format,
    bytes: &'a [u8],
    /// The number of weights that share a scale.
    group: usize,
}

impl<'a> CodebookPanel<'a> {
    /// Returns `None` if `format` has no codebook.
    pub fn new(format: Format, bytes: &'a [u8]) -> Option<Self> {
        Some(Self { format, bytes, group: format.codebook_planes()?.group })
    }

    /// Multiplies the panel by each of `rows`, and adds a panel's width of results for each row to `sums`.
    pub fn accumulate<S: Simd>(&self, s: S, rows: QuantizedRows, sums: &mut [f32], scratch: &mut [f32]) {
        let unpacked = &mut scratch[..RUNS * UnpackedRun::floats::<S>()];
        let is_tiled = const { S::TILE >= 4 } && rows.indices.len() > 2;
        for start in (0..rows.runs).step_by(RUNS) {
            self.unpack(s, start, unpacked);
            match (self.group, is_tiled) {
                (16, false) => multiply::<S, GROUPS_OF_16, 1>(s, unpacked, rows, start, sums),
                (16, true) => multiply::<S, GROUPS_OF_16, 4>(s, unpacked, rows, start, sums),
                (_, false) => multiply::<S, GROUPS_OF_32, 1>(s, unpacked, rows, start, sums),
                (_, true) => multiply::<S, GROUPS_OF_32, 4>(s, unpacked, rows, start, sums),
            }
        }
    }

    /// Dequantizes the panel from column `start` on, until `out` is full. `out` is an f32 panel.
    pub fn dequantize<S: Simd>(&self, s: S, start: usize, out: &mut [f32]) {
        let unpacked = &mut [0.0; UnpackedRun::LINES * 2 * MAX_LANES][..UnpackedRun::floats::<S>()];
        for (out, index) in out.chunks_exact_mut(RUN * S::PANEL).zip(start / RUN..) {
            self.unpack(s, index, unpacked);
            vectorized!(s, {
                let layout = const { &BlockLayout::of::<S>(QUANTIZED[GROUPS_OF_32]) };
                let run = UnpackedRun(unpacked);
                for quad in 0..8 {
                    for half in 0..2 {
                        let factors =
                            run.factors(s, layout, if self.group == RUN { 0 } else { quad / 4 }, half);
                        let bytes = run.quad(s, layout, quad, half);
                        let out = &mut out[4 * quad * S::PANEL + half * S::LANES..];
                        dequantize_quad(s, layout, bytes, factors, out);
                    }
                }
            });
        }
    }

    /// Unpacks the runs of one block from run `start` of the panel on, until `out` is full.
    fn unpack<S: Simd>(&self, s: S, start: usize, out: &mut [f32]) {
        specialize!(self.format, F => unpack::<S, F>(s, self.bytes, start, out); SPECIALIZED..QUANTIZED.len(); 16 17 18 19 20 21 22);
    }
}

/// [`CodebookPanel::unpack`] for the format `QUANTIZED[F]`.
fn unpack<S: Simd, const F: usize>(s: S, panel: &[u8], start: usize, out: &mut [f32]) {
    vectorized!(s, {
        let planes = const { &QUANTIZED[F].codebook_planes().expect("a codebook format") };
        let layout = const { &BlockLayout::of::<S>(QUANTIZED[F]) };
        let entries = &planes.codebook.entries()[..1 << planes.codebook.index_bits()];
        let block_bytes = layout.size * S::PANEL;
        let run_bytes = block_bytes / RUNS;
        let block = &panel[start / RUNS * block_bytes..][..block_bytes];
        // The indices of all runs are stored before any is looked up, since a load right after its store is slow.
        for (out, run) in out.chunks_exact_mut(UnpackedRun::floats::<S>()).zip(start % RUNS..RUNS) {
            for line in 0..run_bytes.div_ceil(64) {
                s.prefetch(block.as_ptr().wrapping_add(PREFETCH_DISTANCE + run * run_bytes + 64 * line));
            }
            for half in 0..2 {
                let rows = HalfBlock { s, planes, block, half };
                rows.unpack_indices(run, out);
                rows.unpack_scales(run, out);
            }
        }
        for (out, run) in out.chunks_exact_mut(UnpackedRun::floats::<S>()).zip(start % RUNS..RUNS) {
            for half in 0..2 {
                HalfBlock { s, planes, block, half }.look_up_codes(entries, &layout.table, run, out);
            }
        }
    });
}

/// One block of the rows in one half of a panel.
#[derive(Clone, Copy)]
struct HalfBlock<'a, S> {
    s: S,
    planes: &'a CodebookPlanes,
    block: &'a [u8],
    half: usize,
}

impl<S: Simd> HalfBlock<'_, S> {
    /// Writes each index of one run into the unpacked run `out`, in the place of the first quad that it stands for.
    #[inline(always)]
    fn unpack_indices(self, run: usize, out: &mut [f32]) {
        let quads = self.planes.codebook.entry_weights() / 4;
        for_each_quad!(QUAD => {
            if QUAD.is_multiple_of(quads) {
                UnpackedRun::write_quad(self.s, QUAD, self.half, self.index(run, QUAD / quads), out);
            }
        });
    }

    /// Replaces the indices in the unpacked run `out` with the run's eight quads. `table` has the byte of each code.
    #[inline(always)]
    fn look_up_codes(self, entries: &[u32], table: &[u8; 16], run: usize, out: &mut [f32]) {
        let Self { s, planes, half, .. } = self;
        let signs =
            if planes.codebook.has_signs() { self.word(planes.signs_at + run) } else { s.splat_int(0) };
        for pair in 0..4 {
            // The codes of two quads, in the low and the high nibbles.
            let mut unsigned = s.gather(entries, UnpackedRun(out).words::<S>(2 * pair, half));
            if planes.codebook.entry_weights() == 4 {
                let second = s.gather(entries, UnpackedRun(out).words::<S>(2 * pair + 1, half));
                unsigned = s.or(unsigned, s.shift_left(second, 4));
            }
            let codes = s.or(unsigned, s.and(s.shift_left(signs, 3 - pair), s.splat_int(!0x7777_7777)));
            for nibble in 0..2 {
                let codes = s.and(s.shift_right(codes, 4 * nibble), s.splat_int(0x0f0f_0f0f));
                UnpackedRun::write_quad(s, 2 * pair + nibble, half, s.lookup(table, codes), out);
            }
        }
    }

    /// Writes the scale of each group of one run into the unpacked run `out`.
    #[inline(always)]
    fn unpack_scales(self, run: usize, out: &mut [f32]) {
        let Self { s, planes, block, half } = self;
        let groups = RUN / planes.group;
        let scale = s.mul(s.load_f16(&block[2 * half * S::LANES..]), s.splat(planes.codebook.scale_unit()));
        let nibbles = self.field(planes.scales_at, 4 * groups * run);
        for group in 0..groups {
            let nibble = s.convert(s.and(s.shift_right(nibbles, 4 * group), s.splat_int(15)));
            let group_scale = s.mul_add(nibble, s.add(scale, scale), scale);
            UnpackedRun::write_factors(s, group, half, (group_scale, s.splat(0.0)), out);
        }
    }

    /// The index at `position` among those of one run.
    #[inline(always)]
    fn index(self, run: usize, position: usize) -> S::I {
        let Self { s, planes, .. } = self;
        let count = RUN / planes.codebook.entry_weights();
        let low_bytes = self.word(run * count / 4 + position / 4);
        let low = s.and(s.shift_right(low_bytes, position % 4 * 8), s.splat_int(255));
        let high_bits = s.shift_left(self.field(planes.high_bits_at, run * count * planes.high_bits), 8);
        let mask = s.splat_int(((1 << planes.high_bits) - 1) << 8);
        s.or(low, s.and(s.shift_right(high_bits, position * planes.high_bits), mask))
    }

    /// One word of each row's [`CodebookPlanes`].
    #[inline(always)]
    fn word(self, index: usize) -> S::I {
        self.s.load_quads(&self.block[(2 + 4 * index) * S::PANEL + 4 * self.half * S::LANES..])
    }

    /// The bits from `bit` on, up to the end of their word, in the plane that begins at word `plane_at`.
    #[inline(always)]
    fn field(self, plane_at: usize, bit: usize) -> S::I {
        self.s.shift_right(self.word(plane_at + bit / 32), bit % 32)
    }
}

/// Multiplies an unpacked block by the runs of `rows` from `start` on, in tiles of `T` rows.
fn multiply<S: Simd, const F: usize, const T: usize>(
    s: S,
    unpacked: &[f32],
    rows: QuantizedRows,
    start: usize,
    sums: &mut [f32],
) {
    vectorized!(s, {
        let floats = UnpackedRun::floats::<S>();
        for first in (0..rows.indices.len()).step_by(T) {
            microkernel::accumulate::<S, F, T, _>(
                s,
                RUNS,
                #[inline(always)]
                |index| UnpackedRun(&unpacked[index * floats..][..floats]),
                rows.tile(first, start),
                &mut sums[first * S::PANEL..],
            );
        }
    });
}
