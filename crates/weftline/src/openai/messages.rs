//! The conversation in a chat request: its messages, tools and switches for reasoning.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::protocol::{ApiError, JsonRequest};
use crate::{ChatRequest, Message, Role, Tool, ToolChoice};

const REASONING_EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Deserialize)]
struct ConversationFields {
    #[serde(default)]
    tools: Vec<Tool>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    enable_thinking: Option<bool>,
    reasoning_effort: Option<String>,
    add_generation_prompt: Option<bool>,
    /// vLLM's clients send false for a chat. Either way the prompt has the BOS that the model wants.
    #[serde(rename = "add_special_tokens")]
    _add_special_tokens: Option<bool>,
}

pub(super) fn read_conversation(json: &mut JsonRequest) -> Result<ChatRequest, ApiError> {
    let mut chat = ChatRequest::new(read_messages(json)?);
    let fields: ConversationFields = json.take()?;
    chat.tools = fields.tools;
    if let Some(choice) = &fields.tool_choice {
        chat.tool_choice = read_tool_choice(choice)?;
    }
    chat.parallel_tool_calls = fields.parallel_tool_calls;
    chat.add_generation_prompt = fields.add_generation_prompt.unwrap_or(true);

    // Of the three ways to switch reasoning, the first that a request uses decides.
    chat.chat_template_kwargs = fields.chat_template_kwargs;
    if let Some(enabled) = fields.enable_thinking
        && !chat.sets_thinking()
    {
        chat = chat.thinking(enabled);
    }
    if let Some(effort) = fields.reasoning_effort {
        if !REASONING_EFFORTS.contains(&effort.as_str()) {
            return Err(ApiError::invalid("reasoning_effort", format!("write one of {REASONING_EFFORTS:?}")));
        }
        if !chat.sets_thinking() {
            chat = chat.thinking(effort != "none");
        }
        chat.chat_template_kwargs.entry("reasoning_effort").or_insert(effort.into());
    }
    Ok(chat)
}

/// Takes `messages`. An error names the message that is at fault.
fn read_messages(json: &mut JsonRequest) -> Result<Vec<Message>, ApiError> {
    let list = json.take_value("messages").ok_or_else(|| ApiError::missing("messages"))?;
    let objects: Vec<Map<String, Value>> =
        serde_json::from_value(list).map_err(|error| ApiError::invalid("messages", error))?;
    let mut messages = Vec::new();
    for (index, fields) in objects.into_iter().enumerate() {
        messages.push(read_message(fields, &format!("messages[{index}]"))?);
    }
    Ok(messages)
}

/// OpenAI's message is a chat template's message dictionary, which [`Message`] reads, with three more fields.
fn read_message(mut fields: Map<String, Value>, param: &str) -> Result<Message, ApiError> {
    let has_content = fields.contains_key("content");
    fields.retain(|_, value| !value.is_null());
    if fields.contains_key("function_call") {
        return Err(ApiError::unsupported(&format!("{param}.function_call"), "; use `tool_calls`"));
    }
    if fields.contains_key("audio") {
        return Err(ApiError::unsupported(&format!("{param}.audio"), "; send text only"));
    }
    // `refusal` is the text of a reply in which the assistant declined to answer.
    let refusal = match fields.shift_remove("refusal") {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(_) => return Err(ApiError::invalid(param, "its `refusal` must be a string")),
    };

    let mut message: Message =
        serde_json::from_value(fields.into()).map_err(|error| ApiError::invalid(param, error))?;
    if !has_content && message.role != Role::Assistant {
        return Err(ApiError::invalid(param, "it has no `content`"));
    }
    if !refusal.is_empty() {
        message.content = Some(match message.content.take() {
            Some(text) => text + "\n" + &refusal,
            None => refusal,
        });
    }
    Ok(message)
}

fn read_tool_choice(choice: &Value) -> Result<ToolChoice, ApiError> {
    if let Some(name) = choice["function"]["name"].as_str() {
        return Ok(ToolChoice::Named(name.to_owned()));
    }
    match choice.as_str() {
        Some("none") => Ok(ToolChoice::None),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        _ => {
            let forms =
                r#"write "none", "auto", "required" or {"type": "function", "function": {"name": ...}}"#;
            Err(ApiError::invalid("tool_choice", forms))
        }
    }
}
