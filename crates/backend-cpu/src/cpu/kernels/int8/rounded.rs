//! Inputs, rounded to int8.

use bytemuck::{Pod, Zeroable};

use crate::cpu::layout::RUN;
use crate::cpu::simd::math::ROUNDER;

/// A run of inputs, as multiples of `scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rounded {
    /// Four signed bytes each.
    pub(super) quads: [i32; 8],
    pub(super) scale: f32,
    /// Minus the sum of the first 16 bytes, of the last 16, and of all. They account for the weights' zero
    /// and minimum.
    pub(super) negated_sums: [f32; 3],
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
        let mut bytes = [[0; 16]; 2];
        let mut sums = [0_i32; 2];
        for half in 0..2 {
            for i in 0..16 {
                let level =
                    (x[16 * half + i] * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
                bytes[half][i] = level as i8;
                sums[half] = sums[half].wrapping_sub(level);
            }
        }
        let negated_sums = [sums[0], sums[1], sums[0].wrapping_add(sums[1])].map(|sum| sum as f32);
        *out = Rounded { quads: bytemuck::cast(bytes), scale: most / 127.0, negated_sums };
    }
}
