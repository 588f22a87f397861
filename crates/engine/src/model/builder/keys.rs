//! Metadata, checked before it is trusted.

use std::fmt::Display;
use std::ops::RangeInclusive;

use weftline_gguf::{Error, FromValue, Value};
use weftline_kernels::MAX_SIZE;

use super::Builder;
use crate::model::{ModelError, Result};

/// Bounds layers, heads and the like. The product of two such counts is a valid size.
const MAX_COUNT: u32 = 1 << 12;

/// Keys that Ollama's converter names differently: the usual name, then Ollama's.
const OLLAMA_NAMES: &[(&str, &str)] = &[
    ("attention.temperature_scale", "rope.scaling_beta"),
    ("rope.freq_base", "rope.global.freq_base"),
    ("rope.freq_base_swa", "rope.local.freq_base"),
    ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    ("rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"),
    ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
];

impl<'a> Builder<'a> {
    /// The key as the file names it, with the architecture's prefix.
    pub(super) fn full_key(&self, key: &str) -> String {
        let name = match OLLAMA_NAMES.iter().find(|(usual, _)| *usual == key) {
            Some((_, ollamas)) if !self.has_key(key) && self.has_key(ollamas) => ollamas,
            _ => key,
        };
        format!("{}.{name}", self.architecture)
    }

    /// Whether the file has `key` under exactly that name.
    pub fn has_key(&self, key: &str) -> bool {
        let value = self.checkpoint.metadata().get::<&Value>(&format!("{}.{key}", self.architecture));
        matches!(value, Ok(Some(_)))
    }

    /// Refuses a file without `key`, in a family where no default for it would be right.
    pub fn require(&self, key: &str) -> Result<()> {
        self.checkpoint.metadata().require::<&Value>(&self.full_key(key))?;
        Ok(())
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
}
