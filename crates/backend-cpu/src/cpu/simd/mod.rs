//! The few vector operations that the kernels are written in, once for each instruction set.
#![allow(unsafe_code, reason = "intrinsics")]

/// Implements methods that are one expression of intrinsics each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128"))]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only where the processor has these instructions, and every pointer
            // comes from a slice that was just cut to the length that is accessed.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
pub use simd128::Simd128;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use half::{bf16, f16};

/// The lanes of the widest vector.
pub const MAX_LANES: usize = 16;

/// What the weight bytes of a [`Simd::dot`] can be. Narrow ones are cheaper without a dot instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bytes {
    /// Codes of up to seven bits, without a sign.
    Narrow,
    /// Any `i8`, plus [`Simd::FULL_ZERO`].
    Full,
}

/// Proof that the processor has an instruction set, and that set's vectors of 32-bit lanes.
///
/// Code that calls these methods must be inlined into [`Simd::run`], or each becomes a function call.
/// Loads and stores use the start of their slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    /// A vector of `f32`.
    type F: Copy;
    /// A vector of `i32`, or of four bytes a lane.
    type I: Copy;

    const LANES: usize;
    /// The weight rows in a panel: two vectors.
    const PANEL: usize = 2 * Self::LANES;
    /// The input rows whose sums against a panel fit the registers.
    const TILE: usize;
    /// What is added to full bytes, for an instruction that takes them unsigned.
    const FULL_ZERO: u8 = 0;
    /// Whether dots of narrow bytes are summed in 16 bits, which hold only `128 >> bits` of them.
    const SHORT_SUMS: bool = false;
    /// Whether it pays to unpack narrow codes once for many rows, in place of once for each tile.
    const UNPACKS_AHEAD: bool = false;

    /// Calls `body`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn run<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::F;
    fn load(self, from: &[f32]) -> Self::F;
    fn store(self, to: &mut [f32], x: Self::F);
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// A NaN in `b` is kept.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// A NaN in `b` is kept.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;

    fn convert(self, x: Self::I) -> Self::F;
    fn as_bits(self, x: Self::F) -> Self::I;
    fn as_float(self, x: Self::I) -> Self::F;

    fn splat_int(self, x: i32) -> Self::I;
    /// Four bytes into each lane.
    fn load_quads(self, from: &[u8]) -> Self::I;
    /// One byte into each lane, extending its sign.
    fn load_i8(self, from: &[u8]) -> Self::I;
    /// Two bytes into each lane, extended with zeros.
    fn load_u16(self, from: &[u8]) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, x: Self::I, bits: usize) -> Self::I;
    /// Extends the sign.
    fn shift_right(self, x: Self::I, bits: usize) -> Self::I;
    /// Replaces each byte, which is below 16, with its entry in `table`.
    fn lookup(self, table: &[u8; 16], x: Self::I) -> Self::I;

    /// Adds to each lane the dot product of its four `weights` with its four signed `inputs`, none of which
    /// is -128. `sums` begin as zeros, and mean something only after [`Simd::finish_dot`].
    fn dot(self, bytes: Bytes, sums: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;

    #[inline(always)]
    fn finish_dot(self, _: Bytes, sums: Self::I) -> Self::I {
        sums
    }

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    /// Two bytes into each lane, as a half-precision float.
    #[inline(always)]
    fn load_f16(self, from: &[u8]) -> Self::F {
        let half = self.load_u16(from);
        let magnitude = self.and(half, self.splat_int(0x7fff));
        let sign = self.shift_left(self.and(half, self.splat_int(0x8000)), 16);
        // Multiplying by 2¹¹² moves the exponent's bias, and normalises small values.
        let finite =
            self.mul(self.as_float(self.shift_left(magnitude, 13)), self.splat(f32::from_bits(239 << 23)));
        // Only the exponent of infinities and NaNs carries into bit 15.
        let special =
            self.shift_right(self.shift_left(self.add_int(magnitude, self.splat_int(0x400)), 16), 31);
        self.as_float(
            self.or(self.or(self.as_bits(finite), sign), self.and(special, self.splat_int(0xff << 23))),
        )
    }

    /// Two bytes into each lane, as the top of an `f32`.
    #[inline(always)]
    fn load_bf16(self, from: &[u8]) -> Self::F {
        self.as_float(self.shift_left(self.load_u16(from), 16))
    }
}

/// A way to store floats.
pub trait Element: bytemuck::Pod + Send + Sync {
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F {
        s.load(from)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F {
        s.load_f16(bytemuck::cast_slice(from))
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::F {
        s.load_bf16(bytemuck::cast_slice(from))
    }
}
