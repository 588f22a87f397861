//! Reads the requests to `/chat/completions` and `/completions`.

use serde::Deserialize;
use serde_json::Value;

use super::constraint;
use super::messages::read_conversation;
use super::sampling::{self, count_or_minus_one, within};
use crate::protocol::{
    ApiError, CompletionInput, CompletionRequest, JsonRequest, MAX_CHOICES, MAX_TOP_LOG_PROBS, TextOrIds,
};

/// Fields that become compact lists at once and have limits of their own, so the limit on JSON values leaves
/// them out.
const COMPACT_FIELDS: [&str; 2] = ["prompt", "logit_bias"];
/// OpenAI's default `max_tokens` for `/completions`. A chat has no default.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;

#[derive(Deserialize)]
struct ChatFields {
    #[serde(default)]
    logprobs: bool,
    top_logprobs: Option<i64>,
}

#[derive(Deserialize)]
struct CompletionFields {
    #[serde(default)]
    echo: bool,
    logprobs: Option<i64>,
    suffix: Option<String>,
}

/// The fields that every kind of request has, apart from those of sampling.
#[derive(Deserialize)]
struct SharedFields {
    n: Option<i64>,
    /// -1 stands for no limit, as in llama.cpp.
    max_completion_tokens: Option<i64>,
    /// The older name of `max_completion_tokens`.
    max_tokens: Option<i64>,
    /// llama.cpp's name for `max_tokens`.
    n_predict: Option<i64>,
    /// transformers' name for `max_tokens`.
    max_new_tokens: Option<i64>,
    /// The Responses API's name for `max_tokens`.
    max_output_tokens: Option<i64>,
    /// A string or a list of strings.
    stop: Option<Value>,
    /// Anthropic's name for `stop`.
    #[serde(default)]
    stop_sequences: Vec<String>,
    #[serde(default)]
    stop_token_ids: Vec<u32>,
    #[serde(default)]
    ignore_eos: bool,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    stream_options: StreamOptions,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// Reads and checks the body of a request to `/chat/completions`.
pub fn read_chat(body: Value) -> Result<CompletionRequest, ApiError> {
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&COMPACT_FIELDS)?;
    let mut request = CompletionRequest::new(CompletionInput::Chat(read_conversation(&mut json)?));

    json.refuse_unless("prompt", "null")?;
    let fields: ChatFields = json.take()?;
    let alternatives = read_alternatives("top_logprobs", fields.top_logprobs)?.unwrap_or(0);
    if fields.logprobs {
        request.log_probs = Some(alternatives);
    } else if alternatives > 0 {
        return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
    }
    read_shared_fields(request, json)
}

/// Reads and checks the body of a request to `/completions`.
pub fn read_completion(body: Value) -> Result<CompletionRequest, ApiError> {
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&COMPACT_FIELDS)?;
    let prompt = json.take_value("prompt").ok_or_else(|| ApiError::missing("prompt"))?;
    let prompts = read_prompts("prompt", prompt, MAX_CHOICES, "prompts")?;

    let fields: CompletionFields = json.take()?;
    let mut request = CompletionRequest::new(CompletionInput::Prompts { prompts, echo: fields.echo });
    request.max_tokens = Some(DEFAULT_COMPLETION_TOKENS);
    request.log_probs = read_alternatives("logprobs", fields.logprobs)?;
    request.suffix = fields.suffix.filter(|suffix| !suffix.is_empty());
    read_shared_fields(request, json)
}

/// Adds the fields that every kind of request has to `request`, and deals with the fields that remain.
pub(crate) fn read_shared_fields(
    mut request: CompletionRequest,
    mut json: JsonRequest,
) -> Result<CompletionRequest, ApiError> {
    let fields: SharedFields = json.take()?;
    if let Some(n) = within("n", fields.n, 1..=MAX_CHOICES as i64)? {
        request.n = n as u32;
    }
    // Of the limits that a request gives, the last one in this list decides.
    for (name, count) in [
        ("max_output_tokens", fields.max_output_tokens),
        ("max_new_tokens", fields.max_new_tokens),
        ("n_predict", fields.n_predict),
        ("max_tokens", fields.max_tokens),
        ("max_completion_tokens", fields.max_completion_tokens),
    ] {
        if let Some(count) = count_or_minus_one(name, count)? {
            request.max_tokens = u32::try_from(count).ok();
        }
    }
    if let Some(stop) = fields.stop {
        request.stop = read_stop_strings(stop)?;
    }
    request.stop.extend(fields.stop_sequences);
    request.stop_token_ids = fields.stop_token_ids;
    request.ignore_eos = fields.ignore_eos;
    request.stream = fields.stream;
    request.stream_usage = fields.stream_options.include_usage == Some(true);
    request.sampling = sampling::read(&mut json)?;
    request.constraint = constraint::read(&mut json)?;

    json.refuse_fields_of_other_routes()?;
    json.ignore_unread()?;
    request.check_limits()?;
    Ok(request)
}

/// Checks how many alternatives the field `name` asks for beside each token's log-probability.
fn read_alternatives(name: &str, count: Option<i64>) -> Result<Option<u32>, ApiError> {
    let count = within(name, count, 0..=i64::from(MAX_TOP_LOG_PROBS))?;
    Ok(count.map(|count| count as u32))
}

fn read_stop_strings(stop: Value) -> Result<Vec<String>, ApiError> {
    match stop {
        Value::String(text) => Ok(vec![text]),
        list => serde_json::from_value(list)
            .map_err(|_| ApiError::invalid("stop", "it must be a string or a list of them")),
    }
}

/// Reads the field `name` as a text, a list of token ids, or a list of at most `limit` of either. `noun` is what
/// the error for too many calls them.
///
/// An untagged enum would buffer millions of ids twice.
pub(super) fn read_prompts(
    name: &str,
    value: Value,
    limit: usize,
    noun: &str,
) -> Result<Vec<TextOrIds>, ApiError> {
    let items = match value {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
        single => vec![single],
    };
    if items.is_empty() {
        return Err(ApiError::invalid(name, "it is empty; send at least one"));
    }
    if items.len() > limit {
        return Err(ApiError::invalid(name, format!("it may hold {limit} {noun}, not {}", items.len())));
    }
    let malformed = |_| ApiError::invalid(name, "it must be a text, token ids, or a list of either");
    let mut prompts = Vec::new();
    for item in items {
        prompts.push(match item {
            Value::String(text) => TextOrIds::Text(text),
            ids => TextOrIds::Ids(serde_json::from_value(ids).map_err(malformed)?),
        });
    }
    Ok(prompts)
}
