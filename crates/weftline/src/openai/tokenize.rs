//! `/tokenize`, which vLLM and llama.cpp have added to OpenAI's API.

use serde::Deserialize;
use serde_json::{Value, json};

use super::read_chat;
use super::unread::check_unread;
use crate::Markers;
use crate::protocol::{ApiError, CompletionInput, JsonRequest, ServedModel};

#[derive(Deserialize)]
struct TextFields {
    prompt: Option<String>,
    /// llama.cpp's name for `prompt`.
    content: Option<String>,
    /// Whether the ids begin with BOS, if the model wants one.
    add_special_tokens: Option<bool>,
    /// llama.cpp's name for `add_special_tokens`.
    add_special: Option<bool>,
    /// Whether the names of special tokens in the text become those tokens.
    #[serde(default)]
    parse_special: bool,
}

pub(super) fn answer(served: &ServedModel, body: Value) -> Result<Value, ApiError> {
    let ids = if body.get("messages").is_some() { chat_ids(served, body)? } else { text_ids(served, body)? };
    Ok(json!({"count": ids.len(), "max_model_len": served.model().context(), "tokens": ids}))
}

fn chat_ids(served: &ServedModel, body: Value) -> Result<Vec<u32>, ApiError> {
    let CompletionInput::Chat(chat) = read_chat(body)?.input else {
        unreachable!("a chat request holds a conversation");
    };
    served.tokenize_chat(&chat)
}

fn text_ids(served: &ServedModel, body: Value) -> Result<Vec<u32>, ApiError> {
    let mut json = JsonRequest::new(body)?;
    let fields: TextFields = json.take()?;
    let text = match (fields.prompt, fields.content) {
        (Some(text), None) | (None, Some(text)) => text,
        (Some(_), Some(_)) => {
            return Err(ApiError::unsupported("prompt", " beside `content`; leave one out"));
        }
        (None, None) => return Err(ApiError::missing("prompt")),
    };
    check_unread(&json)?;

    let tokenizer = served.model().tokenizer();
    let markers = if fields.parse_special { Markers::Anywhere } else { Markers::Nowhere };
    let ids = tokenizer.encode_with(&text, markers).ids;
    let adds_bos = fields.add_special_tokens.or(fields.add_special) == Some(true);
    Ok(if adds_bos { tokenizer.with_bos(ids) } else { ids })
}
