//! Metadata, checked before it is trusted.

use std::fmt::Display;
use std::ops::RangeInclusive;

use weftline_gguf::{Error, FromValue, Value};
use weftline_kernels::MAX_SIZE;

use super::Builder;
use crate::model::{ModelError, Result};

/// Bounds layers, heads and the like. The product of two such counts is a valid size.
const MAX_COUNT: u32 = 1 << 12;

/// Keys that change the maths in ways that no block follows, each with the values that change nothing.
const UNSUPPORTED: &[(&str, &[f32])] = &[
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
];

impl<'a> Builder<'a> {
    fn full_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn bad_key(&self, key: &str, found: impl Display, expected: impl Display) -> ModelError {
        ModelError::Key { key: self.full_key(key), found: found.to_string(), expected: expected.to_string() }
    }

    /// The whole value of `key`.
    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.checkpoint.metadata().get(&self.full_key(key))?)
    }

    /// The value of `key`, or this layer's entry in it.
    pub fn entry<T: for<'v> FromValue<'v>>(&self, key: &str) -> Result<Option<T>> {
        let (Some(Value::Array(array)), Some(layer)) = (self.get::<&Value>(key)?, self.layer) else {
            return self.get(key);
        };
        let entry = array.iter().nth(layer as usize).and_then(|entry| T::from_value(&entry));
        let expected = || format!("{} for each of {} layers", T::EXPECTED, self.layer_count);
        entry.map(Some).ok_or_else(|| self.bad_key(key, array, expected()))
    }

    fn entry_or<T: for<'v> FromValue<'v>>(&self, key: &str, default: Option<T>) -> Result<T> {
        Ok(self.entry(key)?.or(default).ok_or_else(|| Error::MissingKey(self.full_key(key)))?)
    }

    /// An integer in `range`. It is required if it has no default.
    pub fn within(&self, key: &str, default: Option<u32>, range: RangeInclusive<u32>) -> Result<u32> {
        match self.entry_or(key, default)? {
            value if range.contains(&value) => Ok(value),
            value => Err(self.bad_key(key, value, format!("from {} to {}", range.start(), range.end()))),
        }
    }

    /// A number of layers, heads, experts or the like.
    pub fn count(&self, key: &str) -> Result<u32> {
        self.within(key, None, 1..=MAX_COUNT)
    }

    pub fn count_or(&self, key: &str, default: u32) -> Result<u32> {
        self.within(key, Some(default), 1..=MAX_COUNT)
    }

    /// Such a number, which is 0 if the model has none of the things.
    pub fn count_or_zero(&self, key: &str) -> Result<u32> {
        self.within(key, Some(0), 0..=MAX_COUNT)
    }

    /// A width, or a number of positions.
    pub fn length(&self, key: &str) -> Result<u32> {
        self.within(key, None, 1..=MAX_SIZE)
    }

    /// A finite number above 0. It is required if it has no default.
    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.entry_or(key, default)? {
            value if value.is_finite() && value > 0.0 => Ok(value),
            value => Err(self.bad_key(key, value, "a positive number")),
        }
    }

    /// A positive number that turns something on. Writers spell "off" as 0 or leave the key out.
    pub fn setting(&self, key: &str) -> Result<Option<f32>> {
        self.entry::<f32>(key)?.filter(|&value| value != 0.0).map(|_| self.positive(key, None)).transpose()
    }

    pub(super) fn refuse_unsupported_keys(&self) -> Result<()> {
        for (key, harmless) in UNSUPPORTED {
            if let Some(value) = self.get::<f32>(key)?.filter(|value| !harmless.contains(value)) {
                return Err(ModelError::Unsupported(format!("`{}` = {value}", self.full_key(key))));
            }
        }
        if self.checkpoint.metadata().iter().any(|(key, _)| key.starts_with("prism.hadamard.")) {
            return Err(ModelError::Unsupported("rotated weights (`prism.hadamard`)".into()));
        }
        self.refuse_if_false("expert_weights_norm")
    }

    pub fn refuse_if_false(&self, key: &str) -> Result<()> {
        match self.get(key)? {
            Some(false) => Err(ModelError::Unsupported(format!("`{}` = false", self.full_key(key)))),
            _ => Ok(()),
        }
    }
}
