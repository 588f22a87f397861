//! The SIMD operations for 64-bit Arm with NEON.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Simd, WeightBytes};

/// NEON with dotprod.
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Calls `body`, which is inlined here and so compiled with these target features.
#[target_feature(enable = "neon,dotprod")]
#[inline(never)]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// The `sdot` instruction, whose intrinsic `vdotq_s32` is not yet stable.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only its registers, and the function requires the feature.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
            sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Neon {
    type F = float32x4_t;
    type I = int32x4_t;

    const LANES: usize = 4;
    const TILE: usize = 8;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found the features.
        unsafe { enabled(body) }
    }

    intrinsics! {
        splat(x: f32) -> float32x4_t = vdupq_n_f32(x);
        load(from: &[f32]) -> float32x4_t = vld1q_f32(from[..4].as_ptr());
        store(to: &mut [f32], x: float32x4_t) = vst1q_f32(to[..4].as_mut_ptr(), x);
        add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);

        convert(x: int32x4_t) -> float32x4_t = vcvtq_f32_s32(x);
        as_bits(x: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(x);
        as_float(x: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(x);

        splat_int(x: i32) -> int32x4_t = vdupq_n_s32(x);
        load_quads(from: &[u8]) -> int32x4_t = vreinterpretq_s32_u8(vld1q_u8(from[..16].as_ptr()));
        load_i8(from: &[u8]) -> int32x4_t = {
            let bytes = vcreate_s8(from[..4].as_ptr().cast::<u32>().read_unaligned().into());
            vmovl_s16(vget_low_s16(vmovl_s8(bytes)))
        };
        load_u16(from: &[u8]) -> int32x4_t =
            vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from[..8].as_ptr()))));
        load_f16(from: &[u8]) -> float32x4_t = vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from[..8].as_ptr())));
        add_int(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
        or(a: int32x4_t, b: int32x4_t) -> int32x4_t = vorrq_s32(a, b);
        shift_left(x: int32x4_t, bits: usize) -> int32x4_t = vshlq_s32(x, vdupq_n_s32(bits as i32));
        shift_right(x: int32x4_t, bits: usize) -> int32x4_t = vshlq_s32(x, vdupq_n_s32(-(bits as i32)));
        lookup(table: &[u8; 16], x: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(x)));

        dot(_bytes: WeightBytes, sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t =
            sdot(sums, weights, inputs);
    }
}
