//! Encoders for the formats that rounding alone can produce. They round as llama.cpp's do.

use half::{bf16, f16};

use crate::{Error, Format, Result};

impl Format {
    /// Stores `values`, a whole number of blocks, as F32, F16, BF16, Q8_0 or Q4_0.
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

/// The first value of the largest magnitude, with its sign. A NaN wins, so that it is not hidden.
fn extreme(values: &[f32; 32]) -> f32 {
    values.iter().fold(0.0, |most, &x| if x.abs() > most.abs() || x.is_nan() { x } else { most })
}

/// The f16 scale, then the bytes that `byte` makes from their index and the scale's inverse.
fn block<const N: usize>(scale: f32, byte: impl Fn(usize, f32) -> u8) -> [u8; N] {
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let stored = f16::from_f32(scale).to_le_bytes();
    std::array::from_fn(|at| if at < 2 { stored[at] } else { byte(at - 2, inverse) })
}

fn q8_0(values: &[f32; 32]) -> [u8; 34] {
    block(extreme(values).abs() / 127.0, |i, inverse| (values[i] * inverse).round() as i8 as u8)
}

/// The extreme takes level -8, the one without a positive twin.
fn q4_0(values: &[f32; 32]) -> [u8; 18] {
    let code = |x: f32| ((x + 8.5) as u8).min(15);
    block(extreme(values) / -8.0, |i, inverse| {
        code(values[i] * inverse) | code(values[i + 16] * inverse) << 4
    })
}
