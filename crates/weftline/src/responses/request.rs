//! Reads a request to `/v1/responses`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::input::History;
use super::tools::{ToolList, ToolNames};
use crate::openai::{read_shared_fields, with_reasoning};
use crate::protocol::{ApiError, CompletionInput, CompletionRequest, JsonRequest};
use crate::{ChatRequest, Grammar};

/// The fields that refer to something which a server has stored, each with the remedy.
const STATEFUL_FIELDS: [(&str, &str); 3] = [
    ("previous_response_id", "send the whole conversation in `input`"),
    ("conversation", "send the whole conversation in `input`"),
    ("prompt", "send the prompt's text in `instructions`"),
];

/// A checked request.
pub(super) struct ResponsesRequest {
    pub completion: CompletionRequest,
    pub tool_names: ToolNames,
    /// Whether later requests may refer to the output's items.
    pub keeps_items: bool,
    /// The request's fields that its response repeats.
    pub echoed_fields: Map<String, Value>,
}

#[derive(Deserialize)]
struct ConversationFields {
    instructions: Option<String>,
    #[serde(default)]
    tools: Vec<Value>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize)]
struct OutputFields {
    #[serde(default)]
    text: TextOptions,
    #[serde(default)]
    include: Vec<String>,
    store: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct TextOptions {
    format: Option<TextFormat>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum TextFormat {
    Text,
    JsonObject,
    JsonSchema { schema: Value },
}

pub(super) fn read(body: Value) -> Result<ResponsesRequest, ApiError> {
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&["logit_bias"])?;
    let echoed_fields = echoed_fields(json.unread());
    let (chat, tool_names) = read_conversation(&mut json)?;

    json.refuse_unless("background", "false")?;
    json.refuse_unless("n", "1")?;
    let fields: OutputFields = json.take()?;
    if fields.include.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(ApiError::unsupported("include", " for log-probabilities; use /v1/chat/completions"));
    }

    let mut completion = read_shared_fields(CompletionRequest::new(CompletionInput::Chat(chat)), json)?;
    completion.stream_usage = true;
    if let Some(schema) = fields.text.format.and_then(TextFormat::into_schema) {
        if completion.constraint.is_some() {
            return Err(ApiError::invalid("text", "its `format` must be the request's only constraint"));
        }
        completion.constraint = Some(Grammar::JsonSchema(schema));
    }
    let keeps_items = fields.store != Some(false);
    Ok(ResponsesRequest { completion, tool_names, keeps_items, echoed_fields })
}

/// Takes the fields that decide the prompt.
pub(super) fn read_conversation(json: &mut JsonRequest) -> Result<(ChatRequest, ToolNames), ApiError> {
    for (name, remedy) in STATEFUL_FIELDS {
        if json.take_value(name).is_some() {
            return Err(ApiError::unsupported(
                name,
                &format!(", because the server does not store these; {remedy}"),
            ));
        }
    }
    let fields: ConversationFields = json.take()?;
    let mut tools = ToolList::default();
    tools.add_all(fields.tools, "tools")?;
    let history = History::read(fields.instructions, json.take_value("input"), &mut tools)?;

    let mut chat = ChatRequest::new(history.messages);
    let tool_names = tools.offer(&mut chat, fields.tool_choice)?;
    chat.parallel_tool_calls = fields.parallel_tool_calls;
    Ok((with_reasoning(chat, json)?, tool_names))
}

/// The fields that a response repeats, with their defaults where `request` lacks them.
fn echoed_fields(request: &Map<String, Value>) -> Map<String, Value> {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", json!({"effort": null, "summary": null})),
        ("temperature", Value::Null),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
    ];
    let mut fields = Map::new();
    for (name, default) in defaults {
        fields.insert(name.to_owned(), request.get(name).cloned().unwrap_or(default));
    }
    fields
}

impl TextFormat {
    /// The JSON Schema that the answer must follow, or `None` for plain text.
    fn into_schema(self) -> Option<Value> {
        match self {
            Self::Text => None,
            Self::JsonObject => Some(json!({"type": "object"})),
            Self::JsonSchema { schema } => Some(schema),
        }
    }
}
