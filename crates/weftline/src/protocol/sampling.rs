//! The sampling settings that a request changes.

use crate::Settings;

/// The seeds with which llama.cpp's clients ask for a fresh one: -1, and the same as 32 unsigned bits.
const FRESH_SEEDS: [i128; 2] = [-1, 0xFFFF_FFFF];

/// The sampling settings that a request names. The other settings keep the model's own values.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the field of that name in `Settings`")]
pub struct SamplingOverrides {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub repeat_last_n: Option<u32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
}

impl SamplingOverrides {
    /// The seed that a user's number stands for, or `None` for -1 and 4,294,967,295, which ask for a fresh
    /// seed. Any other negative number is a seed of its own.
    pub fn fixed_seed(number: i128) -> Option<u64> {
        if FRESH_SEEDS.contains(&number) { None } else { Some(number as u64) }
    }

    /// Writes the settings that the request names over `settings`.
    pub fn apply(&self, settings: &mut Settings) {
        settings.temperature = self.temperature.unwrap_or(settings.temperature);
        settings.top_k = self.top_k.unwrap_or(settings.top_k);
        settings.top_p = self.top_p.unwrap_or(settings.top_p);
        settings.min_p = self.min_p.unwrap_or(settings.min_p);
        settings.repeat_penalty = self.repeat_penalty.unwrap_or(settings.repeat_penalty);
        settings.repeat_last_n = self.repeat_last_n.unwrap_or(settings.repeat_last_n);
        settings.presence_penalty = self.presence_penalty.unwrap_or(settings.presence_penalty);
        settings.frequency_penalty = self.frequency_penalty.unwrap_or(settings.frequency_penalty);
        settings.bias.extend(&self.bias);
        settings.seed = self.seed.unwrap_or(settings.seed);
    }
}
