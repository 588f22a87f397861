//! The `context` of `/api/generate`: a list of numbers that a client sends back to continue a conversation.
//!
//! Ollama puts token ids there, which clients treat as opaque. Here the numbers are the bytes of the messages as
//! JSON, so that the next prompt goes through the chat template like any other.

use serde_json::{Value, json};

use crate::protocol::ApiError;
use crate::{Message, Role};

/// The most messages in a context. The limit on a request's JSON values does not see them.
const MAX_MESSAGES: usize = 50_000;

/// A message is stored as its role and its text.
type StoredMessage = (Role, String);

pub(super) fn encode(messages: &[Message]) -> Value {
    let stored: Vec<StoredMessage> =
        messages.iter().map(|message| (message.role, message.text().to_owned())).collect();
    json!(stored).to_string().into_bytes().into()
}

pub(super) fn decode(context: Value) -> Result<Vec<Message>, ApiError> {
    let foreign = |_| ApiError::invalid("context", "it is not from a response of this server; leave it out");
    let bytes: Vec<u8> = serde_json::from_value(context).map_err(foreign)?;
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let stored: Vec<StoredMessage> = serde_json::from_slice(&bytes).map_err(foreign)?;
    if stored.len() > MAX_MESSAGES {
        return Err(ApiError::invalid("context", format!("it may hold {MAX_MESSAGES} messages")));
    }
    Ok(stored.into_iter().map(|(role, text)| Message::new(role, text)).collect())
}
