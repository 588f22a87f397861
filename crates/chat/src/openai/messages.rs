//! The messages of a chat request.

use serde_json::{Map, Value};

use super::{ApiError, Fields};
use crate::{Message, Role};

/// Takes the conversation. An error names the message that is at fault.
pub(super) fn read(fields: &mut Fields) -> Result<Vec<Message>, ApiError> {
    let messages: Vec<Map<String, Value>> = fields.required("messages")?;
    let read = |(index, message)| one(message, &format!("messages[{index}]"));
    messages.into_iter().enumerate().map(read).collect()
}

fn one(mut fields: Map<String, Value>, param: &str) -> Result<Message, ApiError> {
    let has_content = fields.contains_key("content");
    fields.retain(|_, value| !value.is_null());
    for (name, remedy) in [("function_call", "; use `tool_calls`"), ("audio", "; send text only")] {
        if fields.contains_key(name) {
            return Err(ApiError::unsupported(&format!("{param}.{name}"), remedy));
        }
    }
    let message: Message =
        serde_json::from_value(fields.into()).map_err(|error| ApiError::invalid(param, error))?;
    if !has_content && message.role != Role::Assistant {
        return Err(ApiError::invalid(param, "it has no `content`"));
    }
    Ok(message)
}
