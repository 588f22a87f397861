//! Quantization of activations to int8, like the `Q8_1` activations of llama.cpp.

use bytemuck::{Pod, Zeroable};

use crate::cpu::packing::{CENTRED_ZERO, RUN};
use crate::cpu::simd::math::ROUNDER;

/// The length of a field that only WebAssembly needs.
const NEGATIVE_MAGNITUDES: usize = if cfg!(target_arch = "wasm32") { 3 } else { 0 };
/// The length of a field that only x86-64 needs.
const CENTRES: usize = if cfg!(target_arch = "x86_64") { 2 } else { 0 };

/// A run of 32 activations, as int8 multiples of `scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedRun {
    /// The codes, with four signed bytes in each word.
    pub(super) quads: [i32; 8],
    pub(super) scale: f32,
    /// The negated sums of the first 16 codes, of the last 16, and of all 32. The microkernel uses them to correct
    /// for the zero point and the minimum of the weights.
    pub(super) negated_sums: [f32; 3],
    /// The same three sums over the negative codes alone, which are kept only where an instruction set has
    /// [`Simd::NEGATES_BY_NOT`](crate::cpu::simd::Simd::NEGATES_BY_NOT).
    pub(super) negative_magnitudes: [i32; NEGATIVE_MAGNITUDES],
    /// For each 16 codes, the two 16-bit sums that the [centred microkernel](super::centred) begins at.
    /// The first corrects for the zero point in the first two codes of each quad, and the second in the rest.
    pub(super) centres: [i32; CENTRES],
}

/// Quantizes each run of `x`. An activation that is not finite makes its run's scale not finite, so the fault
/// reaches the logits.
#[inline(always)]
pub fn quantize(x: &[f32], out: &mut [QuantizedRun]) {
    // Each stage has a loop of its own, which lets the processor overlap many runs.
    let runs = x.as_chunks::<RUN>().0;
    for (x, out) in runs.iter().zip(&mut *out) {
        out.scale = max_magnitude(x);
    }
    for (x, out) in runs.iter().zip(&mut *out) {
        let max = out.scale;
        out.quads = round_to_codes(x, (127.0 / max).min(f32::MAX));
        out.scale = max / 127.0;
    }
    for out in out {
        out.sum_codes();
    }
}

#[inline(always)]
fn max_magnitude(x: &[f32; RUN]) -> f32 {
    // The bits of floats without a sign have the same order as the floats, with NaN highest.
    let mut max = 0;
    for x in x {
        max = max.max(x.abs().to_bits());
    }
    f32::from_bits(max)
}

#[inline(always)]
fn round_to_codes(x: &[f32; RUN], factor: f32) -> [i32; 8] {
    let mut codes = [0_i8; RUN];
    for (code, x) in codes.iter_mut().zip(x) {
        let level = (x * factor + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        // Unlike a plain cast, a saturating one compiles to the instructions that pack whole vectors.
        *code = level.clamp(-128, 127) as i8;
    }
    bytemuck::cast(codes)
}

impl QuantizedRun {
    /// Fills in the fields that follow from the codes.
    #[inline(always)]
    fn sum_codes(&mut self) {
        let halves: [[u32; 4]; 2] = bytemuck::cast(self.quads);
        let pairs = [negated_pair_sums(halves[0]), negated_pair_sums(halves[1])];
        let [first, last] = pairs.map(|[a, b]| a + b);
        self.negated_sums = [first.into(), last.into(), (first + last).into()];
        for (centre, pair) in self.centres.iter_mut().zip(pairs) {
            *centre = bytemuck::cast(pair.map(|sum| sum.wrapping_mul(CENTRED_ZERO.into())));
        }
        let codes: &[i8] = bytemuck::cast_slice(&self.quads);
        for (sum, codes) in self.negative_magnitudes.iter_mut().zip([&codes[..16], &codes[16..], codes]) {
            *sum = codes.iter().map(|&code| -i32::from(code.min(0))).sum();
        }
    }
}

/// The negated sum of the first two codes of each of `quads`, and that of the last two.
#[inline(always)]
fn negated_pair_sums(quads: [u32; 4]) -> [i16; 2] {
    // Both sums are kept in one word. So that the lower cannot borrow from the upper, each code is raised by 128.
    let mut sums = 0;
    for quad in quads {
        let unsigned = quad ^ 0x8080_8080;
        sums += (unsigned & 0x00ff_00ff) + (unsigned >> 8 & 0x00ff_00ff);
    }
    bytemuck::cast::<u32, [i16; 2]>(sums).map(|sum| 8 * 128 - sum)
}
