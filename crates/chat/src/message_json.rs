//! Reads transformers' message dictionary, with its content parts and every name that reasoning goes by.

use serde::Deserialize;
use serde_json::Value;

use crate::message::null_as_default;
use crate::{Message, Role, ToolCall};

/// A message dictionary as it was written.
#[derive(Deserialize)]
#[serde(expecting = "a message")]
pub(crate) struct JsonMessage {
    role: Role,
    #[serde(default)]
    content: Value,
    reasoning_content: Option<String>,
    /// What vLLM and OpenRouter call `reasoning_content`.
    #[serde(default)]
    reasoning: Value,
    /// What Ollama calls `reasoning_content`.
    #[serde(default)]
    thinking: Value,
    name: Option<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    tool_calls: Vec<ToolCall>,
    tool_call_id: Option<String>,
}

impl TryFrom<JsonMessage> for Message {
    type Error = String;

    fn try_from(json: JsonMessage) -> Result<Self, String> {
        let mut texts = Vec::new();
        let mut thoughts = Vec::new();
        match json.content {
            Value::Null => {}
            Value::String(text) => texts.push(text),
            Value::Array(parts) if parts.is_empty() => texts.push(String::new()),
            Value::Array(parts) => {
                for part in &parts {
                    if part["type"] == "thinking" && json.role == Role::Assistant {
                        thoughts.push(thinking_of(part)?);
                    } else {
                        texts.push(text_of(part)?);
                    }
                }
            }
            _ => return Err("`content` must be a string or a list of text parts".to_owned()),
        }

        // Clients often send the same reasoning under several names.
        let mut reasoning = join_lines(thoughts);
        for field in [json.reasoning_content.as_deref(), json.reasoning.as_str(), json.thinking.as_str()] {
            reasoning = match (reasoning, field) {
                (Some(known), Some(text)) if known.contains(text) => Some(known),
                (Some(known), Some(text)) if !known.is_empty() => Some(known + "\n" + text),
                (known, text) => text.map(str::to_owned).or(known),
            };
        }
        Ok(Self {
            role: json.role,
            content: join_lines(texts),
            reasoning_content: reasoning,
            name: json.name,
            tool_calls: json.tool_calls,
            tool_call_id: json.tool_call_id,
        })
    }
}

fn join_lines(lines: Vec<String>) -> Option<String> {
    lines.into_iter().reduce(|joined, line| joined + "\n" + &line)
}

fn text_of(part: &Value) -> Result<String, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text.to_owned()),
        (Some("text") | None, _) => Err("a content part needs `type` and `text`".to_owned()),
        (Some(kind), _) => Err(format!("content of type `{kind}` is not supported; send text only")),
    }
}

/// The reasoning in a part of type `thinking`. Mistral's API gives it as a list of text parts.
fn thinking_of(part: &Value) -> Result<String, String> {
    match &part["thinking"] {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => Ok(parts.iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err("a content part of type `thinking` needs `thinking`".to_owned()),
    }
}
