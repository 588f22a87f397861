//! The SIMD operations for x86-64 with AVX2.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, WeightBytes, align_stack_frame, index_mask};

/// AVX2 with FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Calls `body`, which is inlined here and so compiled with these target features.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    align_stack_frame::<__m256>();
    body()
}

/// An optimization barrier that returns `x`. Without it, the compiler regroups the additions of a tile and runs out
/// of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut x: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) x, options(nomem, nostack, preserves_flags)) };
    x
}

impl Simd for Avx2 {
    type F = __m256;
    type I = __m256i;

    const LANES: usize = 8;
    const TILE: usize = 4;
    const GEMM_TILE: usize = 6;
    const SHORT_SUMS: bool = true;
    const UNPACKS_AHEAD: bool = true;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found the features.
        unsafe { enabled(body) }
    }

    intrinsics! {
        splat(x: f32) -> __m256 = _mm256_set1_ps(x);
        load(from: &[f32]) -> __m256 = _mm256_loadu_ps(from[..8].as_ptr());
        store(to: &mut [f32], x: __m256) = _mm256_storeu_ps(to[..8].as_mut_ptr(), x);
        add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);

        convert(x: __m256i) -> __m256 = _mm256_cvtepi32_ps(x);
        as_bits(x: __m256) -> __m256i = _mm256_castps_si256(x);
        as_float(x: __m256i) -> __m256 = _mm256_castsi256_ps(x);

        splat_int(x: i32) -> __m256i = _mm256_set1_epi32(x);
        load_quads(from: &[u8]) -> __m256i = _mm256_loadu_si256(from[..32].as_ptr().cast());
        load_i8(from: &[u8]) -> __m256i = _mm256_cvtepi8_epi32(_mm_loadu_si64(from[..8].as_ptr()));
        load_u16(from: &[u8]) -> __m256i = _mm256_cvtepu16_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()));
        load_f16(from: &[u8]) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from[..16].as_ptr().cast()));
        add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        shift_left(x: __m256i, bits: usize) -> __m256i = _mm256_sllv_epi32(x, _mm256_set1_epi32(bits as i32));
        shift_right(x: __m256i, bits: usize) -> __m256i = _mm256_srav_epi32(x, _mm256_set1_epi32(bits as i32));
        lookup(table: &[u8; 16], x: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), x);
        // On AMD's processors the gather instruction is microcoded, and slower than a broadcast load for each lane.
        gather(table: &[u32], indices: &[u32]) -> __m256i = {
            let mask = index_mask(table) as usize;
            let mut pairs = [_mm256_setzero_si256(); 4];
            for (pair, indices) in pairs.iter_mut().zip(indices[..8].as_chunks::<2>().0) {
                let both: u64 = bytemuck::cast(*indices);
                let even = pinned(_mm256_set1_epi32(table[both as usize & mask] as i32));
                let odd = pinned(_mm256_set1_epi32(table[(both >> 32) as usize & mask] as i32));
                *pair = _mm256_blend_epi32::<0b1010_1010>(even, odd);
            }
            let low = _mm256_blend_epi32::<0b1100_1100>(pairs[0], pairs[1]);
            let high = _mm256_blend_epi32::<0b1100_1100>(pairs[2], pairs[3]);
            _mm256_blend_epi32::<0b1111_0000>(low, high)
        };

        // `maddubs` takes unsigned times signed bytes, and adds pairs into 16 bits.
        dot(bytes: WeightBytes, sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i = pinned(match bytes {
            WeightBytes::Narrow => _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs)),
            WeightBytes::Full => {
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
                _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            }
        });
        finish_dot(bytes: WeightBytes, sums: __m256i) -> __m256i = match bytes {
            WeightBytes::Narrow => _mm256_madd_epi16(sums, _mm256_set1_epi16(1)),
            WeightBytes::Full => sums,
        };
        finish_scaled_dot(sums: __m256i, scales: __m256i) -> __m256i = {
            let low_half_twice = _mm_setr_epi32(0x0100_0100, 0x0504_0504, 0x0908_0908, 0x0d0c_0d0c);
            _mm256_madd_epi16(sums, _mm256_shuffle_epi8(scales, _mm256_broadcastsi128_si256(low_half_twice)))
        };
        prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}
