//! The int8 GEMM microkernel: one panel of weights times a tile of as many input rows as the registers can hold sums
//! for.

use super::weights::WeightRun;
use super::{QuantizedRun, centred};
use crate::cpu::packing::{BlockLayout, QUANTIZED, RUN};
use crate::cpu::simd::{Simd, WeightBytes};

/// Multiplies the first `runs` runs of `weights`, of the format `QUANTIZED[F]`, by each of the `T` `rows`, and adds
/// the results to `out`. Each group's dot products are summed as integers, and then scaled and summed as floats.
#[inline(always)]
pub fn accumulate<S: Simd, const F: usize, const T: usize, R: WeightRun>(
    s: S,
    runs: usize,
    weights: impl Fn(usize) -> R,
    mut rows: [&[QuantizedRun]; T],
    out: &mut [f32],
) {
    let layout = const { &BlockLayout::of::<S>(QUANTIZED[F]) };
    let zero = s.splat_int(0);
    let out = &mut out[..T * S::PANEL];
    let mut sums = [[s.splat(0.0); 2]; T];
    for t in 0..T {
        rows[t] = &rows[t][..runs];
        sums[t] = [s.load(&out[t * S::PANEL..]), s.load(&out[t * S::PANEL + S::LANES..])];
    }
    for index in 0..runs {
        let run = weights(index);
        if const { BlockLayout::of::<S>(QUANTIZED[F]).is_centred::<S>() } {
            centred::accumulate_run::<S, F, T>(s, run, &rows, index, &mut sums);
            continue;
        }
        let mut dots = [[zero; 2]; T];
        let mut finished = [[zero; 2]; T];
        for_each_quad!(QUAD => {
            let weights = [run.quad(s, layout, QUAD, 0), run.quad(s, layout, QUAD, 1)];
            for t in 0..T {
                let inputs = s.splat_int(rows[t][index].quads[QUAD]);
                for half in 0..2 {
                    dots[t][half] = s.dot(layout.bytes, dots[t][half], weights[half], inputs);
                    if const { BlockLayout::of::<S>(QUANTIZED[F]).ends_dots::<S>(QUAD) } {
                        let dot = s.finish_dot(layout.bytes, std::mem::replace(&mut dots[t][half], zero));
                        finished[t][half] = s.add_int(finished[t][half], dot);
                    }
                }
            }
            if const { BlockLayout::of::<S>(QUANTIZED[F]).ends_group(QUAD) } {
                // `sum` indexes `negated_sums`: a half of the run for groups of 16, and otherwise the whole run.
                let (group, sum) = if layout.coding.group < RUN { (QUAD / 4, QUAD / 4) } else { (0, 2) };
                let factors = [run.factors(s, layout, group, 0), run.factors(s, layout, group, 1)];
                for t in 0..T {
                    let QuantizedRun { scale, ref negated_sums, ref negative_magnitudes, .. } = rows[t][index];
                    for half in 0..2 {
                        let mut dot = std::mem::replace(&mut finished[t][half], zero);
                        if S::NEGATES_BY_NOT && matches!(layout.bytes, WeightBytes::Full) {
                            dot = s.add_int(dot, s.splat_int(negative_magnitudes.as_slice()[sum]));
                        }
                        let product = dequantize_dot(s, layout, dot, factors[half], s.splat(negated_sums[sum]));
                        sums[t][half] = s.mul_add(product, s.splat(scale), sums[t][half]);
                    }
                }
            }
        });
    }
    for t in 0..T {
        s.store(&mut out[t * S::PANEL..], sums[t][0]);
        s.store(&mut out[t * S::PANEL + S::LANES..], sums[t][1]);
    }
}

/// Turns a group's `Σ byte × input` into `Σ (scale × (byte - zero) - min) × input`.
#[inline(always)]
fn dequantize_dot<S: Simd>(
    s: S,
    layout: &BlockLayout,
    dot: S::I,
    (scale, min): (S::F, S::F),
    negated_sum: S::F,
) -> S::F {
    let mut dot = s.convert(dot);
    if layout.zero > 0 {
        // These are whole numbers below 2²⁴, so nothing is rounded.
        dot = s.mul_add(negated_sum, s.splat(f32::from(layout.zero)), dot);
    }
    let product = s.mul(dot, scale);
    if layout.coding.has_min { s.mul_add(min, negated_sum, product) } else { product }
}
