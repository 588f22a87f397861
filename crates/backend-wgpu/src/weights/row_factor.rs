//! Keeps weights and block scales clear of the f16 subnormals, which WGSL lets a GPU flush to zero. Nearly all
//! `Q6_K` scales of a trained model are subnormal, and so are the smallest weights in an f16 tile.
//!
//! Each row is stored multiplied by a power of two, which brings its largest float to the top of the range of f16.
//! A kernel multiplies the row's result by the inverse, the *row factor*. Both steps are exact, and the inner loops
//! do no more work. Only an f16 that is over 2^28 times smaller than the largest of its row would stay
//! subnormal. Such a value is stored as zero, so that every GPU reads the same weights.

use half::{bf16, f16};

/// The size of a row factor, an f32.
pub const FACTOR_BYTES: u64 = 4;

/// The exponent of a row's largest float after scaling. With 15, an f32 could round to infinity in an f16 tile.
const TOP_EXPONENT: i32 = 14;
/// The largest exponent of the scaling. It keeps the factor of a row of zeros, and the products of that factor with
/// others, well within the range of f32.
const MAX_SHIFT: i32 = 60;

/// The type of a row's weights, or of its block scales and minimums if the row is quantized.
#[derive(Clone, Copy, Debug)]
pub enum Float {
    F16,
    BF16,
    F32,
}

/// Scales up the floats of one row in place, and returns the row factor. Infinities and NaNs stay what they are.
pub fn scale_up(float: Float, bytes: &mut [u8]) -> f32 {
    let exponent = (largest_finite(float, bytes).to_bits() >> 23) as i32 - 127;
    // Scaling down could lose small values, so a row with very large ones stays as it is.
    let shift = (TOP_EXPONENT - exponent).clamp(0, MAX_SHIFT);
    let gain = (1_u64 << shift) as f32;
    match float {
        Float::F16 => {
            for value in bytes.as_chunks_mut().0 {
                *value = scaled_f16(u16::from_le_bytes(*value), shift as u16, gain).to_le_bytes();
            }
        }
        Float::BF16 => {
            for value in bytes.as_chunks_mut().0 {
                let wide = f32::from_bits(u32::from(u16::from_le_bytes(*value)) << 16);
                *value = (((wide * gain).to_bits() >> 16) as u16).to_le_bytes();
            }
        }
        Float::F32 => {
            for value in bytes.as_chunks_mut().0 {
                *value = (f32::from_le_bytes(*value) * gain).to_le_bytes();
            }
        }
    }
    gain.recip()
}

/// The largest finite magnitude. Magnitudes have the order of their bits, and integer comparisons vectorize.
fn largest_finite(float: Float, bytes: &[u8]) -> f32 {
    let largest_below = |infinity: u16| {
        let magnitudes = bytes.as_chunks().0.iter().map(|&value| u16::from_le_bytes(value) & 0x7fff);
        magnitudes.map(|bits| if bits < infinity { bits } else { 0 }).fold(0, u16::max)
    };
    match float {
        Float::F16 => f16::from_bits(largest_below(f16::INFINITY.to_bits())).to_f32(),
        Float::BF16 => bf16::from_bits(largest_below(bf16::INFINITY.to_bits())).to_f32(),
        Float::F32 => {
            let infinity = f32::INFINITY.to_bits();
            let magnitudes = bytes.as_chunks().0.iter().map(|&value| u32::from_le_bytes(value) & 0x7fff_ffff);
            f32::from_bits(magnitudes.map(|bits| if bits < infinity { bits } else { 0 }).fold(0, u32::max))
        }
    }
}

/// Multiplies an f16 by `gain`, which is 2^`shift`. The function works on the bits, because a conversion to f32
/// and back would slow the loading of an F16 model.
fn scaled_f16(bits: u16, shift: u16, gain: f32) -> u16 {
    let sign = bits & 0x8000;
    let magnitude = bits & 0x7fff;
    if magnitude >= f16::INFINITY.to_bits() {
        return bits;
    }
    if magnitude >= f16::MIN_POSITIVE.to_bits() {
        return bits + (shift << 10);
    }
    let scaled = f32::from(magnitude) * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() * gain;
    if scaled < f16::MIN_POSITIVE.to_f32_const() {
        return sign;
    }
    // An f16 has 13 fewer bits of mantissa than an f32, and the bias of its exponent is less by 112.
    sign | ((scaled.to_bits() >> 13) - (112 << 10)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scaled_pair(first: f16, second: f16) -> (f16, f16, f32) {
        let mut row = [first.to_le_bytes(), second.to_le_bytes()];
        let factor = scale_up(Float::F16, row.as_flattened_mut());
        (f16::from_le_bytes(row[0]), f16::from_le_bytes(row[1]), factor)
    }

    #[test]
    fn every_f16_keeps_its_value_and_none_stays_subnormal() {
        for neighbour in [0.0, 1e-6, -0.02, 31.9].map(f16::from_f32) {
            for value in (0..=u16::MAX).map(f16::from_bits) {
                let (stored, _, factor) = scaled_pair(value, neighbour);
                if value.is_nan() {
                    assert!(stored.is_nan());
                } else {
                    assert_eq!((stored.to_f32() * factor).to_bits(), value.to_f32().to_bits());
                    assert_ne!(stored.classify(), std::num::FpCategory::Subnormal, "{value}");
                }
            }
        }
    }

    #[test]
    fn a_subnormal_beside_the_largest_f16_is_stored_as_zero() {
        assert_eq!(scaled_pair(f16::MAX, f16::MIN_POSITIVE_SUBNORMAL), (f16::MAX, f16::ZERO, 1.0));
    }

    #[test]
    fn wider_floats_keep_their_values_and_fill_the_range_of_f16() {
        for largest in [3e-12_f32, 0.02, 20_000.0, 1e30] {
            let values = [-largest, 1e-30, 0.0, f32::NEG_INFINITY].map(bf16::from_f32);
            let mut narrow = values.map(bf16::to_le_bytes);
            let mut wide = values.map(|value| value.to_f32().to_le_bytes());
            let factor = scale_up(Float::BF16, narrow.as_flattened_mut());
            assert_eq!(scale_up(Float::F32, wide.as_flattened_mut()), factor);

            let stored = wide.map(f32::from_le_bytes);
            assert_eq!(narrow.map(|bytes| bf16::from_le_bytes(bytes).to_f32()), stored);
            assert_eq!(stored.map(|value| value * factor), values.map(bf16::to_f32));
            assert!((16384.0..32768.0).contains(&-stored[0]) || (largest > 32768.0 && factor == 1.0));
        }
    }
}
