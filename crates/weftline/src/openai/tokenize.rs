//! `/tokenize`, `/detokenize` and `/tokenizer_info`, which vLLM and llama.cpp have added to OpenAI's API.

use serde::Deserialize;
use serde_json::{Value, json};

use super::read_chat;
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
    parse_special: Option<bool>,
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
    json.ignore_unread()?;

    let tokenizer = served.model().tokenizer();
    // lm-eval finds the ids of BOS and EOS by tokenizing each name alone.
    let id = tokenizer.special_token_id(&text);
    let is_bos_or_eos = id.is_some() && [tokenizer.bos(), tokenizer.eos()].contains(&id);
    let parses_special = fields.parse_special.unwrap_or(is_bos_or_eos);
    let markers = if parses_special { Markers::Anywhere } else { Markers::Nowhere };
    let ids = tokenizer.encode_with(&text, markers).ids;
    let adds_bos = fields.add_special_tokens.or(fields.add_special) == Some(true);
    Ok(if adds_bos { tokenizer.with_bos(ids) } else { ids })
}

/// Answers `/detokenize`. vLLM's clients read `prompt`, and llama.cpp's read `content`.
#[cfg(not(target_family = "wasm"))]
pub(super) fn detokenize(served: &ServedModel, body: Value) -> Result<Value, ApiError> {
    #[derive(Deserialize)]
    struct Fields {
        tokens: Option<Vec<u32>>,
    }

    let mut json = JsonRequest::new(body)?;
    json.limit_values(&[])?;
    let fields: Fields = json.take()?;
    let ids = fields.tokens.ok_or_else(|| ApiError::missing("tokens"))?;
    json.ignore_unread()?;

    let tokenizer = served.model().tokenizer();
    if let Some(id) = ids.iter().find(|&&id| id as usize >= tokenizer.vocab_size()) {
        let cause = format!("{id} is outside the vocabulary of {} tokens", tokenizer.vocab_size());
        return Err(ApiError::invalid("tokens", cause));
    }
    let mut decoder = tokenizer.decoder().show_special(true);
    let mut text: String = ids.iter().map(|&id| decoder.push(id)).collect();
    text += &decoder.finish();
    // `Tokenizer::decode` hides special tokens, but it knows whether encoding added the first space.
    let leading_spaces = |text: &str| text.len() - text.trim_start_matches(' ').len();
    if leading_spaces(&text) > leading_spaces(&tokenizer.decode(&ids)) {
        text.remove(0);
    }
    Ok(json!({"prompt": text, "content": text}))
}

/// Answers `/tokenizer_info`, from which lm-eval learns that it needs no tokenizer of its own.
#[cfg(not(target_family = "wasm"))]
pub(super) fn describe_tokenizer(served: &ServedModel) -> Value {
    let tokenizer = served.model().tokenizer();
    let name = |id: u32| String::from_utf8_lossy(tokenizer.token_bytes(id));
    json!({"bos_token": tokenizer.bos().map(name), "eos_token": tokenizer.eos().map(name)})
}
