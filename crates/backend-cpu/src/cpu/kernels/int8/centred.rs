//! The int8 microkernel of 6-bit codes, for an instruction set that sums dot products in 16 bits.
//!
//! Such sums overflow after two quads of unsigned 6-bit codes. Here they begin at the correction for the zero point
//! instead. They may wrap around on the way, but end as the sums of the signed levels, and four quads of those fit.
//! The instruction that widens the sums then applies the group's scale too, so a whole run is summed as integers.

use super::QuantizedRun;
use super::weights::WeightRun;
use crate::cpu::packing::{BlockLayout, QUANTIZED};
use crate::cpu::simd::{Simd, WeightBytes};

/// Multiplies `run` by run `index` of each of the `T` `rows`, and adds the results to `sums`. The layout of the format
/// `QUANTIZED[F]` must be [centred](BlockLayout::is_centred).
#[inline(always)]
pub fn accumulate_run<S: Simd, const F: usize, const T: usize>(
    s: S,
    run: impl WeightRun,
    rows: &[&[QuantizedRun]; T],
    index: usize,
    sums: &mut [[S::F; 2]; T],
) {
    let layout = const { &BlockLayout::of::<S>(QUANTIZED[F]) };
    let mut dots = [[s.splat_int(0); 2]; T];
    let mut totals = dots;
    for_each_quad!(QUAD => {
        let group = QUAD / 4;
        let weights = [run.quad(s, layout, QUAD, 0), run.quad(s, layout, QUAD, 1)];
        for t in 0..T {
            let QuantizedRun { ref quads, ref centres, .. } = rows[t][index];
            if QUAD == 4 * group {
                dots[t] = [s.splat_int(centres.as_slice()[group]); 2];
            }
            for half in 0..2 {
                dots[t][half] = s.dot(WeightBytes::Narrow, dots[t][half], weights[half], s.splat_int(quads[QUAD]));
                if layout.ends_group(QUAD) {
                    let (_, group_scale) = run.separate_scales(s, layout, group, half);
                    totals[t][half] = s.add_int(totals[t][half], s.finish_scaled_dot(dots[t][half], group_scale));
                }
            }
        }
    });
    for t in 0..T {
        for half in 0..2 {
            let (block_scale, _) = run.separate_scales(s, layout, 0, half);
            let scale = s.mul(block_scale, s.splat(rows[t][index].scale));
            sums[t][half] = s.mul_add(s.convert(totals[t][half]), scale, sums[t][half]);
        }
    }
}
