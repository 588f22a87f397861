//! Reads the requests to `/v1/messages` and `/v1/messages/count_tokens`.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{messages, tools};
use crate::openai::{read_shared_fields, read_tool_options, with_reasoning};
use crate::protocol::{ApiError, CompletionInput, CompletionRequest, JsonRequest, set_reasoning_effort};
use crate::{ChatRequest, Grammar};

/// Fields that need Anthropic's own servers, each with the JSON at which the field does nothing.
const UNSUPPORTED: [(&str, &str); 4] =
    [("compaction", "null"), ("container", "null"), ("mcp_servers", "[]"), ("thread", "null")];

/// Fields that clients send with every request, and that have no effect here.
const WITHOUT_EFFECT: [&str; 4] = ["cache_control", "context_management", "inference_geo", "speed"];

#[derive(Deserialize)]
struct RequestFields {
    max_tokens: Option<u32>,
    #[serde(default)]
    stream: bool,
    #[serde(default)]
    stop_sequences: Vec<String>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    thinking: Option<Thinking>,
    #[serde(default)]
    output_config: OutputConfig,
    /// The beta API's name for `output_config.format`.
    output_format: Option<OutputFormat>,
    /// This is no field of Anthropic's. vLLM and llama.cpp take it on this route too.
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `type`")]
struct Thinking {
    #[serde(rename = "type")]
    mode: ThinkingMode,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Disabled,
    Enabled,
    Adaptive,
    BetweenTools,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with `type` and `schema`")]
enum OutputFormat {
    JsonSchema { schema: Map<String, Value> },
}

/// Reads the body of a request to `/v1/messages`.
pub fn read_request(body: Value) -> Result<CompletionRequest, ApiError> {
    let (mut request, fields) = read(body)?;
    request.max_tokens = Some(fields.max_tokens.ok_or_else(|| ApiError::missing("max_tokens"))?);
    request.stream = fields.stream;
    request.stream_usage = true;
    request.stop.extend(fields.stop_sequences);
    request.sampling.temperature = fields.temperature;
    request.sampling.top_k = fields.top_k;
    request.sampling.top_p = fields.top_p;

    if fields.output_config.format.is_some() && fields.output_format.is_some() {
        return Err(ApiError::invalid("output_format", "give only one of it and `output_config.format`"));
    }
    if let Some(OutputFormat::JsonSchema { schema }) = fields.output_config.format.or(fields.output_format) {
        if request.constraint.is_some() {
            return Err(ApiError::invalid(
                "output_config",
                "its `format` must be the request's only constraint",
            ));
        }
        request.constraint = Some(Grammar::JsonSchema(schema.into()));
    }
    Ok(request)
}

/// Reads a request to count tokens. It may also have the fields that only matter for a reply.
pub(super) fn read_count(body: Value) -> Result<ChatRequest, ApiError> {
    let (request, _) = read(body)?;
    let CompletionInput::Chat(chat) = request.input else {
        unreachable!("a request for a message holds a conversation");
    };
    Ok(chat)
}

/// Reads everything that decides the prompt, and the fields that clients bring from Chat Completions, such as
/// `seed`. The other fields of Anthropic's are checked and returned.
fn read(body: Value) -> Result<(CompletionRequest, RequestFields), ApiError> {
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&[])?;
    let mut chat = messages::read(&mut json)?;
    tools::read(&mut json, &mut chat)?;
    read_tool_options(&mut json, &mut chat)?;
    let fields: RequestFields = json.take()?;
    for (name, neutral_json) in UNSUPPORTED {
        json.refuse_unless(name, neutral_json)?;
    }
    for name in WITHOUT_EFFECT {
        json.take_value(name);
    }
    json.refuse_unless("n", "1")?;

    chat.chat_template_kwargs.clone_from(&fields.chat_template_kwargs);
    if let Some(thinking) = &fields.thinking
        && !chat.sets_thinking()
    {
        chat = chat.thinking(thinking.mode != ThinkingMode::Disabled);
    }
    chat = with_reasoning(chat, &mut json)?;
    // In this API reasoning is off unless the request turns it on, whatever `output_config.effort` is.
    if !chat.sets_thinking() {
        chat = chat.thinking(false);
    }
    if let Some(effort) = &fields.output_config.effort {
        set_reasoning_effort(&mut chat, "output_config.effort", effort)?;
    }
    let request = read_shared_fields(CompletionRequest::new(CompletionInput::Chat(chat)), json)?;
    Ok((request, fields))
}
