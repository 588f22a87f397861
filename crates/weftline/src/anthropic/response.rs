//! Writes a message, its stop reason and usage, and errors.

use serde_json::{Value, json};
use weftline_chat::fresh_id;

use crate::Message;
use crate::protocol::{ApiError, CompletionRequest, FinishReason, FinishedChoice, ServedModel, TotalUsage};

/// The number of random characters in a message's id.
const ID_LENGTH: usize = 24;

/// The signature of every `thinking` block. Nothing checks it, but clients drop a block that has none.
pub(super) const SIGNATURE: &str = "weftline";

/// An error in Anthropic's shape, `{"type": "error", "error": {"type", "message"}}`.
pub(super) fn error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let mut body = json!({"type": "error", "error": {"type": kind, "message": error.message}});
    // The clients' tool runner asks the server to store its conversation. On this code it sends all of it instead.
    if error.param.as_deref() == Some("thread") {
        body["error"]["details"] = json!({"error_code": "thread_unsupported_request"});
    }
    body
}

/// Writes the message that answers one request.
#[derive(Debug)]
pub(super) struct MessageWriter {
    id: String,
    model_name: String,
    max_tokens: Option<u32>,
    /// The most tokens in a prompt and its reply together.
    context: u32,
}

impl MessageWriter {
    pub fn new(served: &ServedModel, request: &CompletionRequest) -> Self {
        Self {
            id: format!("msg_{}", fresh_id(ID_LENGTH)),
            model_name: served.name().to_owned(),
            max_tokens: request.max_tokens,
            context: served.model().engine().max_length(),
        }
    }

    /// The message before it has any content.
    pub fn empty(&self, usage: TotalUsage) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage_object(usage),
        })
    }

    pub fn whole(&self, choice: &FinishedChoice, usage: TotalUsage) -> Value {
        let mut message = self.empty(usage);
        message["content"] = content_blocks(&choice.message).into();
        message["stop_reason"] = self.stop_reason(&choice.reason, usage).into();
        message["stop_sequence"] = stop_sequence(&choice.reason).into();
        message
    }

    pub fn stop_reason(&self, reason: &FinishReason, usage: TotalUsage) -> &'static str {
        let has_tokens_left = self.max_tokens.is_none_or(|limit| usage.generated_tokens < u64::from(limit));
        let is_context_full = usage.prompt_tokens + usage.generated_tokens >= u64::from(self.context);
        match reason {
            FinishReason::Eos => "end_turn",
            FinishReason::StopString(_) => "stop_sequence",
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Length if has_tokens_left && is_context_full => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
        }
    }
}

pub(super) fn stop_sequence(reason: &FinishReason) -> Option<&str> {
    if let FinishReason::StopString(text) = reason { Some(text) } else { None }
}

/// Anthropic's `input_tokens` leaves out the tokens that came from the cache. Clients add the three counts.
pub(super) fn usage_object(usage: TotalUsage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
    })
}

fn content_blocks(reply: &Message) -> Vec<Value> {
    let mut blocks = Vec::new();
    if let Some(reasoning) = &reply.reasoning_content {
        blocks.push(json!({"type": "thinking", "thinking": reasoning, "signature": SIGNATURE}));
    }
    if !reply.text().is_empty() {
        blocks.push(json!({"type": "text", "text": reply.text()}));
    }
    for call in &reply.tool_calls {
        let input = call.function.arguments_object();
        blocks.push(json!({"type": "tool_use", "id": call.id, "name": call.function.name, "input": input}));
    }
    blocks
}
