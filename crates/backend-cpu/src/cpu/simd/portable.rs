//! The SIMD operations in plain Rust, for any processor.

use super::{Simd, WeightBytes};

/// Plain Rust over arrays, for the compiler to vectorize where it can.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Floats = [f32; 4];
type Ints = [i32; 4];

/// Implements each method from an expression for lane `i` of its result.
macro_rules! lanewise {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$i:pat_param| $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            [{ let $i = 0; $lane }, { let $i = 1; $lane }, { let $i = 2; $lane }, { let $i = 3; $lane }]
        }
    )*};
}

impl Simd for Portable {
    type F = Floats;
    type I = Ints;

    const LANES: usize = 4;
    const TILE: usize = 1;

    #[inline(never)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn store(self, to: &mut [f32], x: Floats) {
        to[..4].copy_from_slice(&x);
    }

    #[inline(always)]
    fn load_quads(self, from: &[u8]) -> Ints {
        bytemuck::pod_read_unaligned(&from[..16])
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], x: Ints) -> Ints {
        bytemuck::cast(bytemuck::cast::<_, [u8; 16]>(x).map(|code| table[usize::from(code % 16)]))
    }

    lanewise! {
        splat(x: f32) -> Floats = |_| x;
        load(from: &[f32]) -> Floats = |i| from[..4][i];
        add(a: Floats, b: Floats) -> Floats = |i| a[i] + b[i];
        sub(a: Floats, b: Floats) -> Floats = |i| a[i] - b[i];
        mul(a: Floats, b: Floats) -> Floats = |i| a[i] * b[i];
        div(a: Floats, b: Floats) -> Floats = |i| a[i] / b[i];
        mul_add(a: Floats, b: Floats, c: Floats) -> Floats = |i| a[i] * b[i] + c[i];
        max(a: Floats, b: Floats) -> Floats = |i| if a[i] > b[i] { a[i] } else { b[i] };
        min(a: Floats, b: Floats) -> Floats = |i| if a[i] < b[i] { a[i] } else { b[i] };

        convert(x: Ints) -> Floats = |i| x[i] as f32;
        as_bits(x: Floats) -> Ints = |i| x[i].to_bits() as i32;
        as_float(x: Ints) -> Floats = |i| f32::from_bits(x[i] as u32);

        splat_int(x: i32) -> Ints = |_| x;
        load_i8(from: &[u8]) -> Ints = |i| (from[..4][i] as i8).into();
        load_u16(from: &[u8]) -> Ints = |i| u16::from_le_bytes(from[..8].as_chunks().0[i]).into();
        add_int(a: Ints, b: Ints) -> Ints = |i| a[i].wrapping_add(b[i]);
        and(a: Ints, b: Ints) -> Ints = |i| a[i] & b[i];
        or(a: Ints, b: Ints) -> Ints = |i| a[i] | b[i];
        shift_left(x: Ints, bits: usize) -> Ints = |i| x[i] << bits;
        shift_right(x: Ints, bits: usize) -> Ints = |i| x[i] >> bits;

        dot(_bytes: WeightBytes, sums: Ints, weights: Ints, inputs: Ints) -> Ints = |i| sums[i] + dot(weights[i], inputs[i]);
    }
}

#[inline(always)]
fn dot(a: i32, b: i32) -> i32 {
    let product = |shift: u32| (a << shift >> 24) * (b << shift >> 24);
    product(0) + product(8) + product(16) + product(24)
}
