//! The conversation in a chat request: its messages, tools and switches for reasoning.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::functions;
use crate::protocol::{ApiError, JsonRequest, set_reasoning_effort};
use crate::{ChatRequest, Message, Role, Tool, ToolChoice};

#[derive(Deserialize)]
struct ConversationFields {
    #[serde(default)]
    tools: Vec<Tool>,
    add_generation_prompt: Option<bool>,
    #[serde(default)]
    continue_final_message: bool,
    /// vLLM's clients send false for a chat. Either way the prompt has the BOS that the model wants.
    #[serde(rename = "add_special_tokens")]
    _add_special_tokens: Option<bool>,
}

#[derive(Deserialize)]
struct ToolChoiceFields {
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
}

/// The switches for reasoning. Each provider has its own, and clients send those of all providers.
#[derive(Deserialize)]
struct ReasoningFields {
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    enable_thinking: Option<bool>,
    reasoning_effort: Option<String>,
    /// OpenRouter's switch.
    #[serde(default)]
    reasoning: ReasoningObject,
    /// DeepSeek's and Anthropic's switch, which is an object with a `type`. Some clients send a boolean.
    #[serde(default)]
    thinking: Value,
    /// Ollama's switch, which is a boolean or a level of effort.
    #[serde(default)]
    think: Value,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct ReasoningObject {
    enabled: Option<bool>,
    effort: Option<String>,
}

pub(super) fn read_conversation(json: &mut JsonRequest) -> Result<ChatRequest, ApiError> {
    let mut chat = ChatRequest::new(read_messages(json)?);
    let fields: ConversationFields = json.take()?;
    chat.tools = fields.tools;
    read_tool_options(json, &mut chat)?;
    chat.add_generation_prompt = fields.add_generation_prompt.unwrap_or(true);
    chat.continue_final_message = fields.continue_final_message;
    functions::read(json, &mut chat)?;
    with_reasoning(chat, json)
}

/// Takes `tool_choice` and `parallel_tool_calls`, once `chat` has its tools.
pub(crate) fn read_tool_options(json: &mut JsonRequest, chat: &mut ChatRequest) -> Result<(), ApiError> {
    let fields: ToolChoiceFields = json.take()?;
    if let Some(choice) = &fields.tool_choice {
        chat.tool_choice = read_tool_choice(choice, &mut chat.tools)?;
    }
    chat.parallel_tool_calls = chat.parallel_tool_calls.or(fields.parallel_tool_calls);
    Ok(())
}

/// Takes the switches for reasoning. `chat_template_kwargs` overrides them, and on or off overrides a level.
pub(crate) fn with_reasoning(mut chat: ChatRequest, json: &mut JsonRequest) -> Result<ChatRequest, ApiError> {
    let fields: ReasoningFields = json.take()?;
    chat.chat_template_kwargs.extend(fields.chat_template_kwargs);
    let thinking = match fields.thinking["type"].as_str() {
        Some(kind) => Some(kind != "disabled"),
        None => fields.thinking.as_bool(),
    };
    let switches = [fields.enable_thinking, fields.reasoning.enabled, thinking, fields.think.as_bool()];
    if let Some(enabled) = switches.into_iter().flatten().next()
        && !chat.sets_thinking()
    {
        chat = chat.thinking(enabled);
    }
    for (name, effort) in [
        ("reasoning_effort", fields.reasoning_effort.as_deref()),
        ("reasoning.effort", fields.reasoning.effort.as_deref()),
        ("think", fields.think.as_str()),
    ] {
        if let Some(effort) = effort {
            set_reasoning_effort(&mut chat, name, effort)?;
        }
    }
    Ok(chat)
}

/// Takes `messages`. An error names the message that is at fault.
fn read_messages(json: &mut JsonRequest) -> Result<Vec<Message>, ApiError> {
    let list = json.take_value("messages").ok_or_else(|| ApiError::missing("messages"))?;
    let mut objects: Vec<Map<String, Value>> =
        serde_json::from_value(list).map_err(|error| ApiError::invalid("messages", error))?;
    functions::upgrade_history(&mut objects)?;
    let mut messages = Vec::new();
    for (index, fields) in objects.into_iter().enumerate() {
        messages.push(read_message(fields, &format!("messages[{index}]"))?);
    }
    Ok(messages)
}

/// OpenAI's message is a chat template's message dictionary, which [`Message`] reads, with `audio` and `refusal`.
fn read_message(mut fields: Map<String, Value>, param: &str) -> Result<Message, ApiError> {
    let has_content = fields.contains_key("content");
    fields.retain(|_, value| !value.is_null());
    if fields.contains_key("audio") {
        return Err(ApiError::unsupported(&format!("{param}.audio"), "; send text only"));
    }
    // `refusal` is the text of a reply in which the assistant declined to answer.
    let refusal = match fields.shift_remove("refusal") {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(_) => return Err(ApiError::invalid(param, "its `refusal` must be a string")),
    };
    for part in fields.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten() {
        if part["type"] == "refusal" {
            *part = json!({"type": "text", "text": part["refusal"]});
        }
    }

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

/// Reads `tool_choice`, and removes from `tools` those that it does not allow.
fn read_tool_choice(mut choice: &Value, tools: &mut Vec<Tool>) -> Result<ToolChoice, ApiError> {
    if let Some(allowed) = choice["allowed_tools"]["tools"].as_array() {
        let names: HashSet<&str> =
            allowed.iter().filter_map(|tool| tool["function"]["name"].as_str()).collect();
        tools.retain(|tool| names.contains(tool.name()));
        choice = &choice["allowed_tools"]["mode"];
    }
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
