//! What becomes of the fields of a request that no protocol reads.
//!
//! Such a field is logged and ignored, unless it is known that ignoring the field would change the answer.

use serde_json::Value;

use super::{ApiError, JsonRequest};

/// Unsupported fields that would change the answer, each with the JSON at which the field does nothing.
const UNSUPPORTED: &[(&str, &str)] = &[
    // Samplers and decoding methods.
    ("allowed_token_ids", "null"),
    ("bad_words", "[]"),
    ("best_of", "1"),
    ("dry_multiplier", "0"),
    ("dynatemp_range", "0"),
    ("epsilon_cutoff", "0"),
    ("eta_cutoff", "0"),
    ("guidance_scale", "1"),
    ("length_penalty", "1"),
    ("logits_processors", "[]"),
    ("min_new_tokens", "0"),
    ("min_tokens", "0"),
    ("mirostat", "0"),
    ("mirostat_mode", "0"),
    ("no_repeat_ngram_size", "0"),
    ("num_beams", "1"),
    ("smoothing_factor", "0"),
    ("structural_tag", "null"),
    ("tfs", "1"),
    ("tfs_z", "1"),
    ("top_a", "0"),
    ("top_n_sigma", "-1"),
    ("typical_p", "1"),
    ("use_beam_search", "false"),
    ("xtc_probability", "0"),
    // Changes to the prompt or to the model.
    ("add_generation_prompt", "true"),
    ("add_special_tokens", "true"),
    ("chat_template", "null"),
    ("continue_final_message", "false"),
    ("documents", "[]"),
    ("image_data", "[]"),
    ("lora", "[]"),
    ("lora_path", "null"),
    ("prompt_embeds", "null"),
    ("suffix", r#""""#),
    ("truncate_prompt_tokens", "-1"),
    ("web_search_options", "null"),
    // Changes to what the response holds.
    ("audio", "null"),
    ("echo", "false"),
    ("embd_normalize", "2"),
    ("include_reasoning", "true"),
    ("include_stop_str_in_output", "false"),
    ("modalities", r#"["text"]"#),
    ("n_probs", "0"),
    ("no_stop_trim", "false"),
    ("prompt_logprobs", "null"),
    ("return_hidden_states", "false"),
    ("return_token_ids", "false"),
    ("return_token_strs", "false"),
    ("return_tokens_as_token_ids", "false"),
    ("separate_reasoning", "true"),
    ("skip_special_tokens", "true"),
    ("spaces_between_special_tokens", "true"),
    ("stream_reasoning", "true"),
    ("with_pieces", "false"),
];

/// Fields that change a reply on the routes that read them, each with the JSON at which the field does nothing.
const READ_BY_OTHER_ROUTES: &[(&str, &str)] = &[
    ("format", r#""""#),
    ("functions", "[]"),
    ("images", "[]"),
    ("input", "null"),
    ("instructions", r#""""#),
    ("logprobs", "false"),
    ("messages", "[]"),
    ("num_predict", "-1"),
    ("output_config", "{}"),
    ("output_format", "null"),
    ("previous_response_id", "null"),
    ("prompt", r#""""#),
    ("system", r#""""#),
    ("tools", "[]"),
    ("top_logprobs", "0"),
];

/// Objects that other routes read, each with the keys that change a reply. Other keys, such as `num_ctx`, do not.
const OBJECTS_OF_OTHER_ROUTES: &[(&str, &[&str])] = &[
    ("text", &["format"]),
    (
        "options",
        &[
            "frequency_penalty",
            "min_p",
            "num_predict",
            "presence_penalty",
            "repeat_penalty",
            "seed",
            "stop",
            "temperature",
            "top_k",
            "top_p",
        ],
    ),
];

/// Fields that cannot change an answer, and that are too common to be worth a line in the log.
const HARMLESS: &[&str] = &[
    "cache_prompt",
    "client_metadata",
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

/// The most names of unknown fields that one request puts in the log.
const MAX_LOGGED_NAMES: usize = 16;

impl JsonRequest {
    /// Refuses a request for a reply if it still has a field with which another route would change that reply.
    pub fn refuse_fields_of_other_routes(&mut self) -> Result<(), ApiError> {
        for (name, neutral_json) in READ_BY_OTHER_ROUTES {
            self.refuse_unless(name, neutral_json)?;
        }
        for (name, keys) in OBJECTS_OF_OTHER_ROUTES {
            if let Some(object) = self.unread().get(*name)
                && let Some(key) = keys.iter().find(|key| !object[**key].is_null())
            {
                return Err(ApiError::unsupported(&format!("{name}.{key}"), " on this route; leave it out"));
            }
        }
        Ok(())
    }

    /// Logs the names of the fields that nothing has taken, and ignores those fields. A field that is known to
    /// change the answer, such as `audio` or a sampler that Weftline lacks, is refused instead.
    pub fn ignore_unread(mut self) -> Result<(), ApiError> {
        for (name, neutral_json) in UNSUPPORTED {
            self.refuse_unless(name, neutral_json)?;
        }
        let unknown = self.unread().keys().filter(|name| !HARMLESS.contains(&name.as_str()));
        let names: Vec<String> = unknown.take(MAX_LOGGED_NAMES).map(|name| format!("{name:.64}")).collect();
        if !names.is_empty() {
            tracing::warn!(target: "weftline::ignored", fields = ?names, "ignored unknown fields of a request");
        }
        Ok(())
    }

    /// Takes the unsupported field `name`, and refuses the request unless that field is absent or equals
    /// `neutral_json`. Pass `"null"` for a field that has no neutral value.
    pub fn refuse_unless(&mut self, name: &str, neutral_json: &str) -> Result<(), ApiError> {
        match self.take_value(name) {
            None => Ok(()),
            Some(value) if equals_json(&value, neutral_json) => Ok(()),
            Some(_) if neutral_json == "null" => Err(ApiError::unsupported(name, "; leave it out")),
            Some(_) => Err(ApiError::unsupported(name, &format!(" except as {neutral_json}; leave it out"))),
        }
    }
}

/// Whether `value` equals the JSON in `text`. The numbers `1` and `1.0` are equal.
fn equals_json(value: &Value, text: &str) -> bool {
    match value.as_f64() {
        Some(number) => text.parse() == Ok(number),
        None => serde_json::from_str::<Value>(text).is_ok_and(|parsed| parsed == *value),
    }
}
