//! KV cache quantization: the rule that gives one block its scale and its codes.

use half::f16;
use weftline_kernels::CacheEncoding;

/// Quantizes `values` into `codes`, and returns their scale. Every encoding except `Q8_0` has the codes of `Q4_0`.
#[inline(always)]
pub fn block(encoding: CacheEncoding, values: &[f32], codes: &mut [i8]) -> f16 {
    // `min` and `max` would skip a NaN, but a NaN must reach the logits so that the error is reported.
    if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        codes.fill(0);
        return f16::NAN;
    }
    let (low, high) = values.iter().fold((0.0_f32, 0.0_f32), |(low, high), &x| (low.min(x), high.max(x)));
    let extreme = if high > -low { high } else { low };
    let (scale, min_code, max_code) = match encoding {
        CacheEncoding::Q8_0 => (extreme.abs() / 127.0, -127.0, 127.0),
        _ => (extreme / -8.0, -8.0, 7.0),
    };
    let scale = f16::from_f32(scale.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()));
    let divisor = if scale == f16::ZERO { f32::INFINITY } else { scale.to_f32() };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value / divisor).round_ties_even().clamp(min_code, max_code) as i8;
    }
    scale
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quantized(encoding: CacheEncoding, values: [f32; 4]) -> (f32, [i8; 4]) {
        let mut codes = [1; 4];
        (block(encoding, &values, &mut codes).to_f32(), codes)
    }

    #[test]
    fn the_extreme_value_sets_the_scale_and_ties_go_to_even() {
        assert_eq!(quantized(CacheEncoding::Q8_0, [-254.0, 1.0, 3.0, 9.9]), (2.0, [-127, 0, 2, 5]));
        assert_eq!(quantized(CacheEncoding::Q4_0, [16.0, -15.9, 1.0, 3.0]), (-2.0, [-8, 7, 0, -2]));
        assert_eq!(quantized(CacheEncoding::Q4_0, [16.0, -16.0, 0.0, 0.0]), (2.0, [7, -8, 0, 0]));
    }

    #[test]
    fn scales_beyond_half_precision_vanish_or_saturate() {
        assert_eq!(quantized(CacheEncoding::Q8_0, [1e-9, 0.0, 0.0, -1e-9]), (0.0, [0; 4]));
        assert_eq!(quantized(CacheEncoding::Q4_0, [-1e9, 1e9, 7e4, 0.0]), (65504.0, [-8, 7, 1, 0]));
    }
}
