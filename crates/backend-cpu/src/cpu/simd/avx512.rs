//! The SIMD operations for x86-64 with AVX-512.

use std::arch::x86_64::*;

use super::{Simd, WeightBytes, align_stack_frame, index_mask};

/// AVX-512 with VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

/// Calls `body`, which is inlined here and so compiled with these target features.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
#[inline(never)]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    align_stack_frame::<__m512>();
    body()
}

impl Simd for Avx512 {
    type F = __m512;
    type I = __m512i;

    const LANES: usize = 16;
    const TILE: usize = 8;
    const FULL_ZERO: u8 = 128;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found the features.
        unsafe { enabled(body) }
    }

    intrinsics! {
        splat(x: f32) -> __m512 = _mm512_set1_ps(x);
        load(from: &[f32]) -> __m512 = _mm512_loadu_ps(from[..16].as_ptr());
        store(to: &mut [f32], x: __m512) = _mm512_storeu_ps(to[..16].as_mut_ptr(), x);
        add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);

        convert(x: __m512i) -> __m512 = _mm512_cvtepi32_ps(x);
        as_bits(x: __m512) -> __m512i = _mm512_castps_si512(x);
        as_float(x: __m512i) -> __m512 = _mm512_castsi512_ps(x);

        splat_int(x: i32) -> __m512i = _mm512_set1_epi32(x);
        load_quads(from: &[u8]) -> __m512i = _mm512_loadu_si512(from[..64].as_ptr().cast());
        load_i8(from: &[u8]) -> __m512i = _mm512_cvtepi8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()));
        load_u16(from: &[u8]) -> __m512i = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..32].as_ptr().cast()));
        load_f16(from: &[u8]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from[..32].as_ptr().cast()));
        add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        shift_left(x: __m512i, bits: usize) -> __m512i = _mm512_sllv_epi32(x, _mm512_set1_epi32(bits as i32));
        shift_right(x: __m512i, bits: usize) -> __m512i = _mm512_srav_epi32(x, _mm512_set1_epi32(bits as i32));
        lookup(table: &[u8; 16], x: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), x);
        gather(table: &[u32], indices: &[u32]) -> __m512i = {
            let indices = _mm512_loadu_si512(indices[..16].as_ptr().cast());
            _mm512_i32gather_epi32::<4>(_mm512_and_si512(indices, _mm512_set1_epi32(index_mask(table))), table.as_ptr().cast())
        };

        dot(_bytes: WeightBytes, sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i =
            _mm512_dpbusd_epi32(sums, weights, inputs);
        prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}
