//! The sampling fields of a chat or completion request.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Deserialize;

use crate::protocol::{ApiError, JsonRequest, SamplingOverrides};

const MAX_LOGIT_BIAS: f32 = 100.0;

#[derive(Deserialize)]
struct SamplingFields {
    temperature: Option<f32>,
    /// -1 stands for the whole vocabulary, as in other servers.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    /// vLLM's name for `repeat_penalty`.
    repetition_penalty: Option<f32>,
    /// -1 stands for the whole context, as in llama.cpp.
    repeat_last_n: Option<i64>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    #[serde(default)]
    logit_bias: BTreeMap<u32, f32>,
    /// Any number that fits 64 bits, signed or unsigned.
    seed: Option<i128>,
}

pub(super) fn read(json: &mut JsonRequest) -> Result<SamplingOverrides, ApiError> {
    let fields: SamplingFields = json.take()?;
    if fields.logit_bias.values().any(|bias| bias.abs() > MAX_LOGIT_BIAS) {
        let range = format!("each bias must be from -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}");
        return Err(ApiError::invalid("logit_bias", range));
    }
    let top_k = count_or_minus_one("top_k", fields.top_k)?;
    let repeat_last_n = count_or_minus_one("repeat_last_n", fields.repeat_last_n)?;
    let repeat_penalty = within("repeat_penalty", fields.repeat_penalty, 0.01..=100.0)?;
    let repetition_penalty = within("repetition_penalty", fields.repetition_penalty, 0.01..=100.0)?;
    Ok(SamplingOverrides {
        temperature: within("temperature", fields.temperature, 0.0..=2.0)?,
        top_k: top_k.map(|count| u32::try_from(count).unwrap_or(0)),
        top_p: within("top_p", fields.top_p, 0.0..=1.0)?,
        min_p: within("min_p", fields.min_p, 0.0..=1.0)?,
        repeat_penalty: repeat_penalty.or(repetition_penalty),
        repeat_last_n: repeat_last_n.map(|count| u32::try_from(count).unwrap_or(u32::MAX)),
        presence_penalty: within("presence_penalty", fields.presence_penalty, -2.0..=2.0)?,
        frequency_penalty: within("frequency_penalty", fields.frequency_penalty, -2.0..=2.0)?,
        bias: fields.logit_bias.into_iter().collect(),
        seed: fields.seed.and_then(SamplingOverrides::fixed_seed),
    })
}

/// Refuses the field `name` if its number is outside `range`.
pub(super) fn within<T: PartialOrd + Display>(
    name: &str,
    number: Option<T>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, ApiError> {
    if let Some(number) = &number
        && !range.contains(number)
    {
        let cause = format!("it must be from {} to {}, not {number}", range.start(), range.end());
        return Err(ApiError::invalid(name, cause));
    }
    Ok(number)
}

/// Refuses the field `name` unless its number is a `u32` or -1, which stands for no limit.
pub(super) fn count_or_minus_one(name: &str, number: Option<i64>) -> Result<Option<i64>, ApiError> {
    within(name, number, -1..=i64::from(u32::MAX))
}
