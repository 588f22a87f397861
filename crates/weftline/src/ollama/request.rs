//! The fields that `/api/chat` and `/api/generate` share, among them `options`.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::protocol::{
    ApiError, CompletionInput, CompletionRequest, JsonRequest, SamplingOverrides, set_reasoning_effort,
};
use crate::{ChatRequest, Grammar};

/// Options that are accepted without effect. Most say how to load a model, which the server's flags decide.
/// `num_ctx` and `num_keep` also say how Ollama cuts a long prompt, which Weftline refuses instead.
const OPTIONS_WITHOUT_EFFECT: &[&str] = &[
    "embedding_only",
    "f16_kv",
    "logits_all",
    "low_vram",
    "main_gpu",
    "mirostat_eta",
    "mirostat_tau",
    "num_batch",
    "num_ctx",
    "num_gpu",
    "num_keep",
    "num_thread",
    "numa",
    "penalize_newline",
    "use_mlock",
    "use_mmap",
    "vocab_only",
];

#[derive(Deserialize)]
struct SharedFields {
    stream: Option<bool>,
    #[serde(default)]
    format: Value,
    #[serde(default)]
    think: Value,
    #[serde(default)]
    logprobs: bool,
    #[serde(default)]
    top_logprobs: u32,
}

#[derive(Deserialize)]
struct OptionFields {
    /// A number below 1 stands for no limit.
    num_predict: Option<i64>,
    #[serde(default)]
    stop: Vec<String>,
    seed: Option<i128>,
    temperature: Option<f32>,
    /// A number below 1 stands for the whole vocabulary.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    /// -1 stands for the whole context.
    repeat_last_n: Option<i64>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
}

/// Makes the request for `input` from the fields that remain in `json`.
pub(super) fn read_shared_fields(
    mut input: CompletionInput,
    mut json: JsonRequest,
) -> Result<CompletionRequest, ApiError> {
    let fields: SharedFields = json.take()?;
    if let CompletionInput::Chat(chat) = input {
        input = CompletionInput::Chat(with_think(chat, &fields.think)?);
    }
    let mut request = CompletionRequest::new(input);
    request.stream = fields.stream.unwrap_or(true);
    request.constraint = constraint_of(fields.format)?;
    request.log_probs = fields.logprobs.then_some(fields.top_logprobs);
    if let Some(options) = json.take_value("options") {
        read_options(options, &mut request)?;
    }
    json.refuse_unless("_debug_render_only", "false")?;
    json.ignore_unread()?;
    Ok(request)
}

/// Applies `think`, which is a switch or a level of reasoning effort.
fn with_think(mut chat: ChatRequest, think: &Value) -> Result<ChatRequest, ApiError> {
    match think {
        Value::Null => {}
        Value::Bool(enabled) => chat = chat.thinking(*enabled),
        Value::String(effort) => set_reasoning_effort(&mut chat, "think", effort)?,
        _ => return Err(ApiError::invalid("think", r#"write true, false or a level such as "high""#)),
    }
    Ok(chat)
}

fn constraint_of(format: Value) -> Result<Option<Grammar>, ApiError> {
    if format.is_null() || format == "" {
        Ok(None)
    } else if format == "json" {
        Ok(Some(Grammar::JsonSchema(json!({"type": "object"}))))
    } else if format.is_object() {
        Ok(Some(Grammar::JsonSchema(format)))
    } else {
        Err(ApiError::invalid("format", r#"write "json" or a JSON Schema"#))
    }
}

fn read_options(options: Value, request: &mut CompletionRequest) -> Result<(), ApiError> {
    if !options.is_object() {
        return Err(ApiError::invalid("options", "it must be an object"));
    }
    let mut json = JsonRequest::new(options)?;
    let fields: OptionFields = json.take()?;
    for name in OPTIONS_WITHOUT_EFFECT {
        json.take_value(name);
    }
    json.ignore_unread()?;

    let count_or_no_limit = |count: i64| u32::try_from(count).unwrap_or(u32::MAX);
    request.max_tokens = fields.num_predict.filter(|&count| count > 0).map(count_or_no_limit);
    request.stop = fields.stop;
    request.stop.retain(|stop| !stop.is_empty());
    request.sampling = SamplingOverrides {
        temperature: fields.temperature,
        top_k: fields.top_k.map(|count| u32::try_from(count).unwrap_or(0)),
        top_p: fields.top_p,
        min_p: fields.min_p,
        // Clients write 0 to turn the penalty off.
        repeat_penalty: fields.repeat_penalty.map(|penalty| if penalty == 0.0 { 1.0 } else { penalty }),
        repeat_last_n: fields.repeat_last_n.map(count_or_no_limit),
        presence_penalty: fields.presence_penalty,
        frequency_penalty: fields.frequency_penalty,
        bias: Vec::new(),
        seed: fields.seed.and_then(SamplingOverrides::fixed_seed),
    };
    Ok(())
}
