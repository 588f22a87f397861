//! What becomes of the fields of a request that nothing reads.

use serde_json::Value;

use crate::protocol::{ApiError, JsonRequest};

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

/// Refuses any field that has not been read and might change the answer.
pub(super) fn check_unread(json: &JsonRequest) -> Result<(), ApiError> {
    for (name, value) in json.unread() {
        if HARMLESS.contains(&name.as_str()) {
            continue;
        }
        let Some((_, default)) = DEFAULTS.iter().find(|(known, _)| known == name) else {
            return Err(ApiError::unsupported(name, "; leave it out"));
        };
        if !equals_json(value, default) {
            return Err(ApiError::unsupported(name, &format!(" except as {default}; leave it out")));
        }
    }
    Ok(())
}

/// Whether `value` equals the JSON in `text`. The numbers `1` and `1.0` are equal.
fn equals_json(value: &Value, text: &str) -> bool {
    match value.as_f64() {
        Some(number) => text.parse() == Ok(number),
        None => serde_json::from_str::<Value>(text).is_ok_and(|parsed| parsed == *value),
    }
}
