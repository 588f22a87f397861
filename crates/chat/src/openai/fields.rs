//! Reading a request field by field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ApiError;

/// Fields that cannot change an answer.
const HARMLESS: &[&str] = &[
    "cache_prompt",
    "metadata",
    "model",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// Unsupported fields that clients and routers send unasked, and the JSON with which each does nothing.
const DEFAULTS: &[(&str, &str)] = &[
    ("add_generation_prompt", "true"),
    ("add_special_tokens", "true"),
    ("bad_words", "[]"),
    ("best_of", "1"),
    ("continue_final_message", "false"),
    ("echo", "false"),
    ("function_call", r#""none""#),
    ("functions", "[]"),
    ("include_reasoning", "true"),
    ("include_stop_str_in_output", "false"),
    ("length_penalty", "1"),
    ("min_tokens", "0"),
    ("mirostat", "0"),
    ("modalities", r#"["text"]"#),
    ("no_stop_trim", "false"),
    ("return_hidden_states", "false"),
    ("return_token_ids", "false"),
    ("return_token_strs", "false"),
    ("separate_reasoning", "true"),
    ("skip_special_tokens", "true"),
    ("spaces_between_special_tokens", "true"),
    ("stream_reasoning", "true"),
    ("suffix", r#""""#),
    ("top_a", "0"),
    ("typical_p", "1"),
    ("use_beam_search", "false"),
    ("verbosity", r#""medium""#),
    ("with_pieces", "false"),
];

/// A request's fields, taken one at a time so that an error can name its field and none is ignored.
/// Null counts as absent.
#[derive(Clone, Debug)]
pub struct Fields(Map<String, Value>);

impl Fields {
    /// The fields of a JSON object.
    pub fn new(body: Value) -> Result<Self, ApiError> {
        let Value::Object(mut fields) = body else {
            return Err(ApiError::new(400, "invalid_json", "the request must be a JSON object"));
        };
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    /// Takes a field that may be absent.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let read = |value| serde_json::from_value(value).map_err(|error| ApiError::invalid(name, error));
        self.0.shift_remove(name).map(whole_as_integer).map(read).transpose()
    }

    /// Takes a field that must be there.
    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.optional(name)?.ok_or_else(|| missing(name))
    }

    /// Takes a field that must be there, without making a copy of its JSON.
    pub(super) fn required_json(&mut self, name: &str) -> Result<Value, ApiError> {
        self.0.shift_remove(name).ok_or_else(|| missing(name))
    }

    /// Refuses a request whose fields, apart from the `exempt` ones, hold more than `limit` JSON values.
    pub(super) fn limit_values(&self, limit: usize, exempt: &[&str]) -> Result<(), ApiError> {
        let mut total = 0;
        for (name, value) in self.0.iter().filter(|(name, _)| !exempt.contains(&name.as_str())) {
            total += count_values(value);
            if total > limit {
                let cause = format!("it takes the request past {limit} JSON values; shorten it");
                return Err(ApiError::invalid(name, cause));
            }
        }
        Ok(())
    }

    /// Takes a number that may be absent.
    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.optional(name)? {
            Some(number) if !range.contains(&number) => {
                let (least, most) = range.into_inner();
                Err(ApiError::invalid(name, format!("it must be from {least} to {most}, not {number}")))
            }
            number => Ok(number),
        }
    }

    /// Refuses any field that was not taken and might change the answer.
    pub fn finish(self) -> Result<(), ApiError> {
        for (name, value) in self.0.iter().filter(|(name, _)| !HARMLESS.contains(&name.as_str())) {
            let Some((_, default)) = DEFAULTS.iter().find(|(known, _)| known == name) else {
                return Err(ApiError::unsupported(name, "; leave it out"));
            };
            let is_same_number = value.as_f64().is_some_and(|number| default.parse() == Ok(number));
            if !is_same_number && serde_json::from_str::<Value>(default).ok().as_ref() != Some(value) {
                return Err(ApiError::unsupported(name, &format!(" except as {default}; leave it out")));
            }
        }
        Ok(())
    }
}

fn missing(name: &str) -> ApiError {
    ApiError::new(400, "missing_required_parameter", format!("`{name}` is required")).param(name)
}

fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}

/// Some clients have only floats, and write 40 as `40.0`.
fn whole_as_integer(value: Value) -> Value {
    match value.as_f64() {
        Some(number) if number == f64::from(number as i32) => (number as i32).into(),
        _ => value,
    }
}
