//! Writes the responses of `/chat/completions` and `/completions`, whole and in chunks, and errors.

use serde_json::{Map, Value, json};
use weftline_chat::fresh_id;

use crate::protocol::{
    ApiError, CompletionEvent, CompletionInput, CompletionRequest, Encoder, FinishReason, FinishedChoice,
    LogProb, TokenLogProbs, TotalUsage,
};
use crate::{Message, Part, ToolCall};

/// Stands for negative infinity, which JSON lacks, as it does in OpenAI's responses.
const LEAST_LOG_PROB: f32 = -9999.0;
/// The number of random characters in a response's id.
const ID_LENGTH: usize = 24;

/// An error in OpenAI's shape, `{"error": {"message", "type", "param", "code"}}`.
pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}})
}

/// Writes the response to one chat or completion request.
#[derive(Debug)]
pub(super) struct ResponseEncoder {
    id: String,
    created: u64,
    model_name: String,
    is_chat: bool,
    has_log_probs: bool,
    /// For each choice, how many tool calls have begun in chunks.
    sent_calls: Vec<usize>,
}

impl Encoder for ResponseEncoder {
    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value> {
        let entry = match event {
            CompletionEvent::Started { choice, .. } if self.is_chat => {
                self.chunk_entry(choice, json!({"role": "assistant", "content": ""}), Value::Null, None)
            }
            CompletionEvent::Started { .. } => return Vec::new(),
            CompletionEvent::Delta { choice, parts, log_probs } => {
                let delta = self.delta(choice, &parts);
                if delta.is_empty() && log_probs.is_empty() {
                    return Vec::new();
                }
                self.chunk_entry(choice, delta.into(), self.log_probs(&log_probs), None)
            }
            CompletionEvent::Finished { choice, reason, .. } => {
                self.chunk_entry(choice, json!({}), Value::Null, Some(finish_reason(&reason)))
            }
            CompletionEvent::Usage(usage) => {
                return vec![self.envelope("chat.completion.chunk", Vec::new(), Some(usage))];
            }
        };
        vec![self.envelope("chat.completion.chunk", vec![entry], None)]
    }

    fn response(&self, choices: Vec<FinishedChoice>, usage: TotalUsage) -> Value {
        let mut entries = Vec::new();
        for (index, choice) in choices.into_iter().enumerate() {
            let mut entry = json!({"index": index});
            if self.is_chat {
                entry["message"] = assistant_message(&choice.message);
            } else {
                entry["text"] = choice.message.text().into();
            }
            entry["logprobs"] = self.log_probs(&choice.log_probs);
            entry["finish_reason"] = finish_reason(&choice.reason).into();
            entries.push(entry);
        }
        self.envelope("chat.completion", entries, Some(usage))
    }
}

impl ResponseEncoder {
    pub fn new(request: &CompletionRequest, model_name: &str) -> Self {
        let is_chat = matches!(request.input, CompletionInput::Chat(_));
        let id_prefix = if is_chat { "chatcmpl" } else { "cmpl" };
        Self {
            id: format!("{id_prefix}-{}", fresh_id(ID_LENGTH)),
            created: web_time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            model_name: model_name.to_owned(),
            is_chat,
            has_log_probs: request.log_probs.is_some(),
            sent_calls: vec![0; request.choices()],
        }
    }

    /// A whole response or chunk around its `choices`. `chat_object` is its `object` if it answers a chat.
    fn envelope(&self, chat_object: &str, choices: Vec<Value>, usage: Option<TotalUsage>) -> Value {
        let object = if self.is_chat { chat_object } else { "text_completion" };
        let mut body =
            json!({"id": self.id, "object": object, "created": self.created, "model": self.model_name});
        body["choices"] = choices.into();
        if let Some(usage) = usage {
            body["usage"] = json!({
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.generated_tokens,
                "total_tokens": usage.prompt_tokens + usage.generated_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            });
        }
        body
    }

    /// The entry in a chunk's `choices`. A chunk of `/completions` has only the text of `delta`.
    fn chunk_entry(
        &self,
        choice: usize,
        delta: Value,
        log_probs: Value,
        finish_reason: Option<&str>,
    ) -> Value {
        let mut entry = json!({"index": choice});
        if self.is_chat {
            entry["delta"] = delta;
        } else {
            entry["text"] = delta["content"].as_str().unwrap_or_default().into();
        }
        entry["logprobs"] = log_probs;
        entry["finish_reason"] = finish_reason.into();
        entry
    }

    /// The `delta` that delivers `parts`.
    fn delta(&mut self, choice: usize, parts: &[Part]) -> Map<String, Value> {
        let mut message = Message::assistant("");
        for part in parts {
            message.push(part);
        }
        let mut delta = Map::new();
        if let Some(reasoning) = &message.reasoning_content {
            delta.insert("reasoning_content".to_owned(), reasoning.as_str().into());
        }
        if !message.text().is_empty() {
            delta.insert("content".to_owned(), message.text().into());
        }
        let calls = self.call_pieces(choice, parts);
        if !calls.is_empty() {
            delta.insert("tool_calls".to_owned(), calls.into());
        }
        delta
    }

    /// The `tool_calls` of a delta, with one entry for each call that `parts` begin or continue. Calls are
    /// numbered through all the chunks of a choice.
    fn call_pieces(&mut self, choice: usize, parts: &[Part]) -> Vec<Value> {
        let mut pieces: Vec<Value> = Vec::new();
        for part in parts {
            match part {
                Part::ToolCallStart { id, name } => {
                    let index = self.sent_calls[choice];
                    self.sent_calls[choice] += 1;
                    let function = json!({"name": name, "arguments": ""});
                    pieces.push(json!({"index": index, "id": id, "type": "function", "function": function}));
                }
                Part::ToolCallArguments(text) => match pieces.last_mut() {
                    Some(piece) => {
                        let arguments = &mut piece["function"]["arguments"];
                        *arguments = [arguments.as_str().unwrap_or_default(), text].concat().into();
                    }
                    None => {
                        let index = self.sent_calls[choice] - 1;
                        pieces.push(json!({"index": index, "function": {"arguments": text}}));
                    }
                },
                _ => {}
            }
        }
        pieces
    }

    /// The `logprobs` of a choice or a chunk, which is null unless the request asked for them.
    fn log_probs(&self, tokens: &[TokenLogProbs]) -> Value {
        if !self.has_log_probs {
            Value::Null
        } else if self.is_chat {
            chat_log_probs(tokens)
        } else {
            completion_log_probs(tokens)
        }
    }
}

fn finish_reason(reason: &FinishReason) -> &'static str {
    match reason {
        FinishReason::Eos | FinishReason::StopString(_) => "stop",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Length => "length",
    }
}

fn assistant_message(message: &Message) -> Value {
    let has_only_calls = message.text().is_empty() && !message.tool_calls.is_empty();
    let content = if has_only_calls { None } else { Some(message.text()) };
    let mut json = json!({"role": "assistant", "content": content, "refusal": null});
    if let Some(reasoning) = &message.reasoning_content {
        json["reasoning_content"] = reasoning.as_str().into();
    }
    if !message.tool_calls.is_empty() {
        let entry = |call: &ToolCall| json!({"id": call.id, "type": "function", "function": function(call)});
        json["tool_calls"] = message.tool_calls.iter().map(entry).collect();
    }
    json
}

fn function(call: &ToolCall) -> Value {
    json!({"name": call.function.name, "arguments": call.function.arguments})
}

/// A chat has one object for each token.
fn chat_log_probs(tokens: &[TokenLogProbs]) -> Value {
    let describe =
        |token: &LogProb| json!({"token": token_text(token), "logprob": finite(token), "bytes": token.bytes});
    let mut content = Vec::new();
    for token in tokens {
        let mut entry = describe(&token.sampled);
        entry["top_logprobs"] = token.top.iter().map(describe).collect();
        content.push(entry);
    }
    json!({"content": content, "refusal": null})
}

/// A completion has four lists, each with one item for each token.
fn completion_log_probs(tokens: &[TokenLogProbs]) -> Value {
    let mut texts: Vec<Value> = Vec::new();
    let mut values: Vec<Value> = Vec::new();
    let mut alternatives: Vec<Value> = Vec::new();
    let mut offsets: Vec<Value> = Vec::new();
    for token in tokens {
        texts.push(token_text(&token.sampled).into());
        offsets.push(token.text_offset.into());
        if !token.is_scored {
            values.push(Value::Null);
            alternatives.push(Value::Null);
            continue;
        }
        values.push(finite(&token.sampled).into());
        let mut top = Map::new();
        for alternative in &token.top {
            // Tokens that are only part of a character have the same text. The likeliest comes first, and stays.
            top.entry(token_text(alternative)).or_insert(finite(alternative).into());
        }
        alternatives.push(top.into());
    }
    json!({"tokens": texts, "token_logprobs": values, "top_logprobs": alternatives, "text_offset": offsets})
}

fn token_text(token: &LogProb) -> String {
    String::from_utf8_lossy(&token.bytes).into_owned()
}

fn finite(token: &LogProb) -> f32 {
    token.value.max(LEAST_LOG_PROB)
}
