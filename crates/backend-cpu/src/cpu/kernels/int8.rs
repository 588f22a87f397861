//! Quantized weights times inputs that are rounded to int8.

use bytemuck::{Pod, Zeroable};

use crate::cpu::layout::{Layout, QUANTIZED, RUN};
use crate::cpu::simd::Simd;
use crate::cpu::simd::math::ROUNDER;

/// A run of inputs, as multiples of `scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rounded {
    /// Four signed bytes each.
    quads: [i32; 8],
    scale: f32,
    /// Minus the sum of the first 16 bytes, of the last 16, and of all. They account for the weights' zero
    /// and minimum.
    negated_sums: [i32; 3],
}

/// Rounds each run of `x`. A value that is not finite spoils its run's scale, and so is not hidden.
#[inline(always)]
pub fn round(x: &[f32], out: &mut [Rounded]) {
    for (x, out) in x.as_chunks::<RUN>().0.iter().zip(out) {
        // Magnitudes are ordered as their bits are.
        let mut most = 0;
        for x in x {
            most = most.max(x.abs().to_bits());
        }
        let most = f32::from_bits(most);
        let inverse = (127.0 / most).min(f32::MAX);
        let (mut bytes, mut sums) = ([[0; 16]; 2], [0_i32; 2]);
        for half in 0..2 {
            for i in 0..16 {
                let level =
                    (x[16 * half + i] * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
                (bytes[half][i], sums[half]) = (level as i8, sums[half].wrapping_sub(level));
            }
        }
        let negated_sums = [sums[0], sums[1], sums[0].wrapping_add(sums[1])];
        *out = Rounded { quads: bytemuck::cast(bytes), scale: most / 127.0, negated_sums };
    }
}

/// The products of a panel of format `F` with each of `rows`, a panel's width each, into `out`.
/// Meanwhile it fetches `lines` cache lines for each run, from `next` on.
pub fn multiply<S: Simd, const F: usize, const T: usize>(
    s: S,
    panel: &[u8],
    rows: [&[Rounded]; T],
    (next, lines): (*const u8, usize),
    out: &mut [f32],
) {
    vectorized!(s, {
        let layout = const { &Layout::of::<S>(QUANTIZED[F]) };
        let (block_bytes, groups) = (layout.size * S::PANEL, RUN / layout.coding.group);
        let runs = panel.len() / block_bytes * layout.runs;
        let mut rows = rows;
        for row in &mut rows {
            *row = &row[..runs];
        }
        let mut sums = [[s.splat(0.0); 2]; T];
        for index in 0..runs {
            let (block, run) =
                (&panel[index / layout.runs * block_bytes..][..block_bytes], index % layout.runs);
            let step = (64 * lines).min(block_bytes / layout.runs);
            for line in 0..lines {
                s.prefetch(next.wrapping_add(index * step + 64 * line));
            }
            let codes = layout.run::<S>(block, run);
            let mut dots = [[s.splat_int(0); 2]; T];
            for_each_quad!(QUAD => {
                let weights = [layout.quad(s, codes, QUAD, 0), layout.quad(s, codes, QUAD, 1)];
                for t in 0..T {
                    let inputs = s.splat_int(rows[t][index].quads[QUAD]);
                    dots[t][0] = s.dot(layout.bytes, dots[t][0], weights[0], inputs);
                    dots[t][1] = s.dot(layout.bytes, dots[t][1], weights[1], inputs);
                }
                if const { (4 * QUAD + 4).is_multiple_of(Layout::of::<S>(QUANTIZED[F]).coding.group) } {
                    let (group, sum) = if groups == 2 { (2 * run + QUAD / 4, QUAD / 4) } else { (run, 2) };
                    let factors = [layout.factors(s, block, group, 0), layout.factors(s, block, group, 1)];
                    for t in 0..T {
                        for half in 0..2 {
                            let dot = std::mem::replace(&mut dots[t][half], s.splat_int(0));
                            let Rounded { scale, ref negated_sums, .. } = rows[t][index];
                            let product = weigh(s, layout, dot, factors[half], negated_sums[sum]);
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
    });
}

/// Turns a group's `Σ byte × input` into `Σ (scale × (byte - zero) - min) × input`.
#[inline(always)]
fn weigh<S: Simd>(s: S, layout: &Layout, dot: S::I, (scale, min): (S::F, S::F), negated_sum: i32) -> S::F {
    let (mut dot, negated_sum) = (s.finish_dot(layout.bytes, dot), s.splat_int(negated_sum));
    if layout.zero > 0 {
        dot = s.add_int(dot, s.shift_left(negated_sum, layout.zero.ilog2() as usize));
    }
    let product = s.mul(s.convert(dot), scale);
    if layout.coding.has_min { s.mul_add(min, s.convert(negated_sum), product) } else { product }
}
