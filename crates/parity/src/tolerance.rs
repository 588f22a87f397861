//! How far a backend's result may be from the reference, as a fraction of the row's largest magnitude (at least 1).

use weftline_kernels::{CacheEncoding, Precision};

#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// The bound when all arithmetic is in f32.
    pub in_f32: f32,
    /// The bound once a matmul has run in f16, which keeps 11 bits of each factor.
    pub in_f16: f32,
}

impl Tolerance {
    const fn always(bound: f32) -> Self {
        Self { in_f32: bound, in_f16: bound }
    }

    /// For numbers that are only copied, or go through one correctly rounded operation.
    pub const EXACT: Self = Self::always(0.0);
    /// For a few roundings, in any order and with or without fused multiply-add.
    pub const ARITHMETIC: Self = Self::always(1e-6);
    /// `exp`, `tanh` and `inverseSqrt` are approximated, and short sums may go in any order.
    pub const FUNCTION: Self = Self::always(1e-5);
    /// A matmul sums thousands of terms in any order. Formats with a block minimum subtract two large sums.
    pub const MATMUL: Self = Self { in_f32: 2e-5, in_f16: 2e-3 };
    /// The error of an attention score is multiplied into the result through `exp`.
    pub const ATTENTION: Self = Self { in_f32: 3e-5, in_f16: 4e-3 };
    /// The errors of a hundred tokens accumulate in a recurrent state.
    pub const RECURRENCE: Self = Self::always(3e-5);
    /// One step of f16, since WGSL lets a conversion round up or down.
    pub const HALF_STEP: Self = Self::always(1e-3);
    /// For several matmuls in sequence.
    pub const CHAIN: Self = Self { in_f32: 1e-4, in_f16: 5e-3 };
    /// A key that differs in its last bit can round to the next f16.
    const CHAIN_WITH_HALF_CACHE: Self = Self { in_f32: 2e-3, in_f16: 6e-3 };
    /// Activations that the backend computed itself may quantize to other integers than the reference's, or not be
    /// quantized at all. Each quantization costs up to 1%. The same kernels are tested tightly in cases that choose
    /// their inputs.
    const CHAIN_WITH_INT8: Self = Self::always(5e-2);

    /// For RoPE: an f32 angle of `position` radians is uncertain in about its last two bits.
    pub fn rotation(position: u32) -> Self {
        Self::always(1e-5 + 2.0 * f32::EPSILON * position as f32)
    }

    /// For several matmuls in sequence, with an unquantized KV cache between them.
    pub fn chain(precision: Precision, encoding: CacheEncoding) -> Self {
        match (precision, encoding) {
            (Precision::Exact, CacheEncoding::F32) => Self::CHAIN,
            (Precision::Exact, _) => Self::CHAIN_WITH_HALF_CACHE,
            _ => Self::CHAIN_WITH_INT8,
        }
    }
}

/// Returns the largest error of `found` as a fraction of `bound`, or a description of the first number that exceeds
/// the bound. Each number is compared with the nearest of the `allowed` results, the first of which is the exact
/// one.
pub fn compare(found: &[f32], allowed: &[&[f32]], width: usize, bound: f32) -> Result<f32, String> {
    let exact = allowed[0];
    if found.len() != exact.len() {
        return Err(format!("{} numbers came back, not {}", found.len(), exact.len()));
    }
    let sizes: Vec<f32> =
        exact.chunks(width.max(1)).map(|row| row.iter().fold(1.0, |most, x| x.abs().max(most))).collect();
    // `min` skips a NaN, which leaves the error infinite.
    let error = |at: usize| {
        allowed.iter().map(|result| (found[at] - result[at]).abs()).fold(f32::INFINITY, f32::min)
            / sizes[at / width]
    };
    let worst = (0..found.len()).map(error).fold(0.0, f32::max);
    let mut wrong = (0..found.len()).filter(|&at| !exact[at].is_finite() || error(at) > bound);
    let Some(first) = wrong.next() else {
        return Ok(if worst == 0.0 { 0.0 } else { worst / bound });
    };
    Err(format!(
        "row {}, column {} is {}, not {}; {} of {} x {width} numbers are wrong, by up to {worst:.1e} where \
         {bound:.1e} is allowed",
        first / width,
        first % width,
        found[first],
        exact[first],
        1 + wrong.count(),
        sizes.len(),
    ))
}
