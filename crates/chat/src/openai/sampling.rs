//! The sampling fields of a request.

use std::collections::BTreeMap;

use weftline_sampling::Settings;

use super::{ApiError, Fields};

/// The seeds with which llama.cpp's clients ask for a fresh one: -1, and the same as 32 unsigned bits.
const FRESH_SEEDS: [i128; 2] = [-1, 0xFFFF_FFFF];

/// The sampling settings that a request names. The rest keep the model's own values.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the field of that name in `Settings`")]
pub struct Sampling {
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

impl Sampling {
    pub(super) fn read(fields: &mut Fields) -> Result<Self, ApiError> {
        let bias: BTreeMap<u32, f32> = fields.optional("logit_bias")?.unwrap_or_default();
        if bias.values().any(|bias| bias.abs() > 100.0) {
            return Err(ApiError::invalid("logit_bias", "each bias must be from -100 to 100"));
        }
        let penalty = fields.within("repetition_penalty", 0.01..=100.0)?;
        let seed = fields.within("seed", i128::from(i64::MIN)..=i128::from(u64::MAX))?;
        let repeat_last_n = fields.within("repeat_last_n", -1..=i64::from(u32::MAX))?;
        Ok(Self {
            temperature: fields.within("temperature", 0.0..=2.0)?,
            // Other servers write -1 for the whole vocabulary.
            top_k: fields.within("top_k", -1..=i64::from(u32::MAX))?.map(|top_k| top_k.max(0) as u32),
            top_p: fields.within("top_p", 0.0..=1.0)?,
            min_p: fields.within("min_p", 0.0..=1.0)?,
            repeat_penalty: fields.within("repeat_penalty", 0.01..=100.0)?.or(penalty),
            // llama.cpp's clients write -1 for the whole context.
            repeat_last_n: repeat_last_n.map(|count| u32::try_from(count).unwrap_or(u32::MAX)),
            presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?,
            frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?,
            bias: bias.into_iter().collect(),
            seed: seed.and_then(Self::fixed_seed),
        })
    }

    /// The seed that a user's number stands for, or `None` if it is -1 or 4,294,967,295, which ask for a
    /// fresh seed. Any other negative number is a seed of its own.
    pub fn fixed_seed(number: i128) -> Option<u64> {
        (!FRESH_SEEDS.contains(&number)).then_some(number as u64)
    }

    /// Changes what the request named, and leaves the rest.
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
