//! The levels of reasoning effort that protocols ask for.

use super::ApiError;
use crate::ChatRequest;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Gives the chat template the level `effort`, which is the value of the request's field `param`. The level
/// also turns reasoning on or off, unless `chat` does that already.
pub fn set_reasoning_effort(chat: &mut ChatRequest, param: &str, effort: &str) -> Result<(), ApiError> {
    if !EFFORTS.contains(&effort) {
        return Err(ApiError::invalid(param, format!("write one of {EFFORTS:?}")));
    }
    if !chat.sets_thinking() {
        *chat = std::mem::replace(chat, ChatRequest::new([])).thinking(effort != "none");
    }
    chat.chat_template_kwargs.entry("reasoning_effort").or_insert(effort.into());
    Ok(())
}
