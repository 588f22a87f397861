//! Round-to-nearest quantization, for the formats that need no search. The rounding matches llama.cpp's.

use half::{bf16, f16};

use crate::{Error, Format, Result};

impl Format {
    /// Quantizes `values`, a whole number of blocks, to Q8_0 or Q4_0, or stores them as F32, F16 or BF16.
    pub fn encode(self, values: &[f32]) -> Result<Vec<u8>> {
        if !values.len().is_multiple_of(self.block_weights()) {
            return Err(Error::PartialBlock { format: self, count: values.len(), unit: "values" });
        }
        let blocks = values.as_chunks().0.iter();
        Ok(match self {
            Self::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
            Self::BF16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
            Self::Q8_0 => blocks.flat_map(q8_0).collect(),
            Self::Q4_0 => blocks.flat_map(q4_0).collect(),
            _ => return Err(Error::NoEncoder(self)),
        })
    }
}

/// The first value of the largest magnitude, with its sign. The result is NaN if any value is NaN, so that
/// quantization does not hide damage.
fn signed_abs_max(values: &[f32; 32]) -> f32 {
    values.iter().fold(0.0, |most, &x| if x.abs() > most.abs() || x.is_nan() { x } else { most })
}

/// Builds a stored block: `scale` in f16, followed by `byte(index, 1 / scale)` for each remaining byte.
fn block<const N: usize>(scale: f32, byte: impl Fn(usize, f32) -> u8) -> [u8; N] {
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let stored = f16::from_f32(scale).to_le_bytes();
    std::array::from_fn(|at| if at < 2 { stored[at] } else { byte(at - 2, inverse) })
}

fn q8_0(values: &[f32; 32]) -> [u8; 34] {
    block(signed_abs_max(values).abs() / 127.0, |i, inverse| (values[i] * inverse).round() as i8 as u8)
}

/// The value of the largest magnitude gets level -8, because the levels run from -8 to 7.
fn q4_0(values: &[f32; 32]) -> [u8; 18] {
    let code = |x: f32| ((x + 8.5) as u8).min(15);
    block(signed_abs_max(values) / -8.0, |i, inverse| {
        code(values[i] * inverse) | code(values[i + 16] * inverse) << 4
    })
}
