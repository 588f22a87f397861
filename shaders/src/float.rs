//! Floating-point parameters of kernels.

use serde::{Serialize, Serializer};

/// A finite `f32` that can be part of a cache key. A template prints it as a WGSL literal, such as `1e-6f`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Float {
    bits: u32,
}

impl From<f32> for Float {
    fn from(value: f32) -> Self {
        Self { bits: value.to_bits() }
    }
}

impl Serialize for Float {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&format!("{:e}f", f32::from_bits(self.bits)))
    }
}
