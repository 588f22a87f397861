//! How far a backend may be from the reference, as a share of the row's largest magnitude (at least 1).

use weftline_kernels::{CacheEncoding, Precision};

#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// With all arithmetic in f32.
    pub single: f32,
    /// Where the suite allows products in f16, which keeps 11 bits of each factor.
    pub half: f32,
}

impl Tolerance {
    const fn always(bound: f32) -> Self {
        Self { single: bound, half: bound }
    }

    /// Numbers are moved, or go through one correctly rounded operation.
    pub const EXACT: Self = Self::always(0.0);
    /// A few roundings, in any order and fused or not.
    pub const ARITHMETIC: Self = Self::always(1e-6);
    /// `exp`, `tanh` and `inverseSqrt` are approximated, and short sums may go in any order.
    pub const FUNCTION: Self = Self::always(1e-5);
    /// Thousands of terms in any order. Formats with a minimum subtract two large sums.
    pub const PRODUCT: Self = Self { single: 2e-5, half: 2e-3 };
    /// The error of a score is multiplied into the result through `exp`.
    pub const ATTENTION: Self = Self { single: 3e-5, half: 4e-3 };
    /// The errors of a hundred rows stay in the state.
    pub const RECURRENCE: Self = Self::always(3e-5);
    /// One step of f16, since WGSL lets a conversion round either way.
    pub const HALF_STEP: Self = Self::always(1e-3);
    /// Several products in a row.
    pub const CHAIN: Self = Self { single: 1e-4, half: 5e-3 };
    /// A key that differs in its last bit can round to the next f16.
    const CHAIN_WITH_HALF_CACHE: Self = Self { single: 2e-3, half: 6e-3 };
    /// Inputs that the backend computed itself may round to other integers, or not be rounded. Each rounding
    /// costs up to 1%. The same kernels are held tightly where the test chooses their inputs.
    const CHAIN_WITH_INT8: Self = Self::always(5e-2);

    /// An f32 angle of `position` radians is uncertain by about two of its last bits.
    pub fn rotation(position: u32) -> Self {
        Self::always(1e-5 + 2.0 * f32::EPSILON * position as f32)
    }

    /// For a chain of products, with a cache of floats on the way.
    pub fn chain(precision: Precision, encoding: CacheEncoding) -> Self {
        match (precision, encoding) {
            (Precision::Exact, CacheEncoding::F32) => Self::CHAIN,
            (Precision::Exact, _) => Self::CHAIN_WITH_HALF_CACHE,
            _ => Self::CHAIN_WITH_INT8,
        }
    }
}

/// The largest error of `found` as a share of `bound`, or a description of the first number beyond it. Each
/// number is held against the nearest of the `allowed` results, the first of which is the exact one.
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
