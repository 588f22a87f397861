//! A portable SIMD abstraction: the few vector operations that the kernels use, implemented once for each
//! instruction set.
#![allow(unsafe_code, reason = "intrinsics")]

/// Implements methods that are one expression of intrinsics each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128"))]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only where the processor has these instructions, and every pointer
            // comes from a slice that was just cut to the length that is accessed, or whose indices were masked.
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
#[cfg(all(target_arch = "wasm32", target_feature = "simd128", feature = "relaxed-simd"))]
mod relaxed_simd;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128", feature = "relaxed-simd"))]
pub use relaxed_simd::RelaxedSimd;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
pub use simd128::Simd128;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use half::{bf16, f16};

/// The number of lanes of the widest vector.
pub const MAX_LANES: usize = 16;

/// The range of the weight bytes of a [`Simd::dot`]. Without a dot-product instruction, narrow bytes are cheaper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightBytes {
    /// Unsigned codes of up to seven bits.
    Narrow,
    /// Any `i8`, plus [`Simd::FULL_ZERO`].
    Full,
}

/// An instruction set, with its vectors of 32-bit lanes. A value of this type proves that the processor has the
/// instruction set.
///
/// Code that calls these methods must be inlined into [`Simd::run`], or each method becomes a function call. Loads
/// and stores use the start of their slice, and panic if the slice is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    /// A vector of `f32`.
    type F: Copy;
    /// A vector of `i32`, or of four bytes in each lane.
    type I: Copy;

    /// The number of 32-bit lanes in a vector.
    const LANES: usize;
    /// The number of weight rows in a packed panel, which fill two vectors (NR in the BLIS papers).
    const PANEL: usize = 2 * Self::LANES;
    /// The number of input rows in a tile, whose sums with a panel fit the registers (MR in the BLIS papers).
    const TILE: usize;
    /// The same for an f32 GEMM over many rows, which needs no registers to convert its weights. It is 4, 6 or 8.
    const GEMM_TILE: usize = if Self::TILE < 8 { 4 } else { 8 };
    /// The offset that is added to [`WeightBytes::Full`] bytes, if the dot-product instruction takes unsigned
    /// weights.
    const FULL_ZERO: u8 = 0;
    /// Whether dot products of narrow bytes are summed in 16 bits, which can hold only `128 >> bits` of them.
    const SHORT_SUMS: bool = false;
    /// Whether [`Simd::dot`] of [`WeightBytes::Full`] bytes falls short by the magnitude of each negative input, which
    /// the caller must add. Such a dot product moves the input's sign to the weight by a bitwise NOT, which is -w - 1.
    const NEGATES_BY_NOT: bool = false;
    /// Whether it is faster to unpack narrow codes once for many rows than once for each tile.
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
    /// The lanewise maximum. A NaN in `b` is kept.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// The lanewise minimum. A NaN in `b` is kept.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;

    /// Converts each integer to a float.
    fn convert(self, x: Self::I) -> Self::F;
    fn as_bits(self, x: Self::F) -> Self::I;
    fn as_float(self, x: Self::I) -> Self::F;

    fn splat_int(self, x: i32) -> Self::I;
    /// Loads four bytes into each lane.
    fn load_quads(self, from: &[u8]) -> Self::I;
    /// Loads one byte into each lane, and extends its sign.
    fn load_i8(self, from: &[u8]) -> Self::I;
    /// Loads two bytes into each lane, and extends them with zeros.
    fn load_u16(self, from: &[u8]) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, x: Self::I, bits: usize) -> Self::I;
    /// An arithmetic shift, which extends the sign.
    fn shift_right(self, x: Self::I, bits: usize) -> Self::I;
    /// Replaces each byte, which is below 16, with its entry in `table`.
    fn lookup(self, table: &[u8; 16], x: Self::I) -> Self::I;

    /// Adds to each lane of `sums` the dot product of the lane's four `weights` and its four signed `inputs`. No
    /// input may be -128. `sums` begins as zeros, and holds 32-bit integers only after [`Simd::finish_dot`].
    fn dot(self, bytes: WeightBytes, sums: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;

    /// Converts the running sums of [`Simd::dot`] to 32-bit integers.
    #[inline(always)]
    fn finish_dot(self, _: WeightBytes, sums: Self::I) -> Self::I {
        sums
    }

    /// [`Simd::finish_dot`] of narrow bytes, times `scales` that fit 16 bits. It needs [`Simd::SHORT_SUMS`].
    fn finish_scaled_dot(self, _sums: Self::I, _scales: Self::I) -> Self::I {
        unreachable!("this instruction set has no 16-bit sums")
    }

    /// Loads into each lane the entry of `table` at one of `indices`. The table's length must be a power of two, and an
    /// index wraps around.
    #[inline(always)]
    fn gather(self, table: &[u32], indices: &[u32]) -> Self::I {
        let mut lanes = [0; MAX_LANES];
        for (lane, &index) in lanes.iter_mut().zip(&indices[..Self::LANES]) {
            *lane = table[index as usize & (table.len() - 1)];
        }
        self.load_quads(bytemuck::cast_slice(&lanes))
    }

    /// Prefetches a cache line. The address need not be valid.
    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    /// Loads an f16 into each lane, and converts it to f32.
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

    /// Loads a bf16 into each lane, and converts it to f32.
    #[inline(always)]
    fn load_bf16(self, from: &[u8]) -> Self::F {
        self.as_float(self.shift_left(self.load_u16(from), 16))
    }
}

/// Aligns the caller's stack frame like `Vector`. Otherwise the compiler spills registers to addresses that are only
/// multiples of 16, where they can straddle two cache lines or even two pages.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack_frame<Vector>() {
    let on_stack = std::mem::MaybeUninit::<Vector>::uninit();
    std::hint::black_box(&on_stack);
}

/// A mask that keeps any index of a gather within `table`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn index_mask(table: &[u32]) -> i32 {
    assert!(!table.is_empty());
    (table.len() - 1) as i32 & i32::MAX
}

/// A float type that can be loaded into a vector of f32.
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
