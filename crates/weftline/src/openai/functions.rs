//! OpenAI's older form of tool calls: `functions`, `function_call` and the role `function`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::response::ResponseEncoder;
use crate::protocol::{ApiError, CompletionEvent, Encoder, FinishedChoice, JsonRequest, TotalUsage};
use crate::{ChatRequest, ToolChoice};

#[derive(Deserialize)]
struct FunctionFields {
    #[serde(default)]
    functions: Vec<Value>,
    function_call: Option<Value>,
}

/// Whether the request `body` offers `functions`, and so expects a `function_call` in place of `tool_calls`.
pub(super) fn are_offered(body: &Value) -> bool {
    body["functions"].as_array().is_some_and(|functions| !functions.is_empty())
}

/// Takes `functions` and `function_call`, and gives them to `chat` as its tools and its choice of tool.
pub(super) fn read(json: &mut JsonRequest, chat: &mut ChatRequest) -> Result<(), ApiError> {
    let fields: FunctionFields = json.take()?;
    if fields.functions.is_empty() {
        return match fields.function_call {
            Some(choice) if choice.is_object() => Err(ApiError::missing("functions")),
            _ => Ok(()),
        };
    }
    if !chat.tools.is_empty() {
        return Err(ApiError::invalid("functions", "give only one of it and `tools`"));
    }
    for function in fields.functions {
        let tool = serde_json::from_value(json!({"type": "function", "function": function}));
        chat.tools.push(tool.map_err(|error| ApiError::invalid("functions", error))?);
    }
    let choice = fields.function_call.unwrap_or("auto".into());
    chat.tool_choice = match (choice.as_str(), choice["name"].as_str()) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (_, Some(name)) => ToolChoice::Named(name.to_owned()),
        _ => return Err(ApiError::invalid("function_call", r#"write "none", "auto" or {"name": ...}"#)),
    };
    chat.parallel_tool_calls = Some(false);
    Ok(())
}

/// Rewrites the calls and results in a history as `tool_calls` and messages of the role `tool`.
pub(super) fn upgrade_history(messages: &mut [Map<String, Value>]) -> Result<(), ApiError> {
    let mut last_call_id = Value::Null;
    for (index, message) in messages.iter_mut().enumerate() {
        if let Some(function) = message.shift_remove("function_call")
            && !function.is_null()
        {
            // Some clients repeat the first of the `tool_calls` here.
            let has_tool_calls = message.get("tool_calls").is_some_and(|calls| calls.get(0).is_some());
            if !function["name"].is_string() {
                return Err(ApiError::missing(&format!("messages[{index}].function_call.name")));
            }
            if !has_tool_calls {
                last_call_id = format!("call{index:05}").into();
                message.insert("tool_calls".to_owned(), json!([{"id": last_call_id, "function": function}]));
            }
        }
        if message.get("role").is_some_and(|role| role == "function") {
            message.insert("role".to_owned(), "tool".into());
            message.entry("tool_call_id").or_insert(last_call_id.take());
        }
    }
    Ok(())
}

/// Writes the response to a request that offers `functions`. Such a reply has at most one call.
#[derive(Debug)]
pub(super) struct FunctionCallEncoder(pub ResponseEncoder);

impl Encoder for FunctionCallEncoder {
    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value> {
        self.0.chunks(event).into_iter().map(|chunk| with_function_calls(chunk, "delta")).collect()
    }

    fn response(&self, choices: Vec<FinishedChoice>, usage: TotalUsage) -> Value {
        with_function_calls(self.0.response(choices, usage), "message")
    }
}

/// Turns the `tool_calls` in the field `message_field` of each choice into a `function_call`.
fn with_function_calls(mut body: Value, message_field: &str) -> Value {
    for choice in body["choices"].as_array_mut().into_iter().flatten() {
        if choice["finish_reason"] == "tool_calls" {
            choice["finish_reason"] = "function_call".into();
        }
        if let Some(message) = choice[message_field].as_object_mut()
            && let Some(Value::Array(pieces)) = message.shift_remove("tool_calls")
        {
            // One chunk may hold several pieces of the call.
            let arguments: String =
                pieces.iter().filter_map(|piece| piece["function"]["arguments"].as_str()).collect();
            let mut call = pieces[0]["function"].clone();
            call["arguments"] = arguments.into();
            message.insert("function_call".to_owned(), call);
        }
    }
    body
}
