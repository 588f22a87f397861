//! Responses, whole and in chunks.

use serde_json::{Map, Value, json};

use super::{Input, Request};
use crate::{Part, ToolCall, fresh_id};

/// Stands for negative infinity, which JSON lacks, as it does in OpenAI's replies.
const LEAST_LOGPROB: f32 = -9999.0;

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The model ended it, or a stop string did.
    Stop,
    /// It ran out of tokens.
    Length,
}

/// Token counts for a whole request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Each prompt counts once, whatever `n` is.
    pub prompt_tokens: u64,
    /// How many of those came from the cache.
    pub cached_tokens: u64,
    /// All replies together.
    pub completion_tokens: u64,
}

/// The bytes and log-probability of a token, and of its likeliest alternatives.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogProbs {
    /// The token that was drawn.
    pub chosen: (Vec<u8>, f32),
    /// Likeliest first.
    pub top: Vec<(Vec<u8>, f32)>,
    /// How many characters of the reply come before the token.
    pub text_offset: usize,
}

#[derive(Debug, Default)]
struct Choice {
    reasoning: String,
    text: String,
    calls: Vec<ToolCall>,
    logprobs: Vec<TokenLogProbs>,
    /// How many calls have gone out in chunks.
    sent_calls: usize,
    has_begun: bool,
    finish_reason: Option<&'static str>,
}

/// Collects the replies to one request, and writes them as chunks or as one response.
#[derive(Debug)]
pub struct Responder {
    id: String,
    created: u64,
    model: String,
    is_chat: bool,
    has_logprobs: bool,
    choices: Vec<Choice>,
}

impl Responder {
    /// Prepares to answer `request` in the name of `model`.
    pub fn new(request: &Request, model: &str) -> Self {
        let is_chat = matches!(request.input, Input::Chat(_));
        Self {
            id: format!("{}-{}", if is_chat { "chatcmpl" } else { "cmpl" }, fresh_id(24)),
            created: web_time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            model: model.to_owned(),
            is_chat,
            has_logprobs: request.logprobs.is_some(),
            choices: (0..request.choices()).map(|_| Choice::default()).collect(),
        }
    }

    /// Adds to the reply `index`, which must be below [`Request::choices`].
    pub fn push(
        &mut self,
        index: usize,
        parts: impl IntoIterator<Item = Part>,
        logprobs: impl IntoIterator<Item = TokenLogProbs>,
    ) {
        let choice = &mut self.choices[index];
        choice.logprobs.extend(logprobs);
        for part in parts {
            match part {
                Part::Reasoning(text) => choice.reasoning += &text,
                Part::Text(text) => choice.text += &text,
                Part::ToolCall(call) => choice.calls.push(call),
            }
        }
    }

    /// Ends the reply `index`.
    pub fn end(&mut self, index: usize, ending: Ending) {
        let choice = &mut self.choices[index];
        choice.finish_reason = Some(match ending {
            Ending::Length => "length",
            Ending::Stop if choice.sent_calls + choice.calls.len() > 0 => "tool_calls",
            Ending::Stop => "stop",
        });
    }

    /// Takes out what has been added to the reply `index`, as the chunks to send.
    pub fn chunks(&mut self, index: usize) -> Vec<Value> {
        let Self { is_chat, has_logprobs, .. } = *self;
        let choice = &mut self.choices[index];
        let entry = |delta: Value, logprobs: Value, finish_reason: Option<&str>| {
            let (key, content) = if is_chat {
                ("delta", delta)
            } else {
                ("text", delta["content"].as_str().unwrap_or("").into())
            };
            json!({"index": index, key: content, "logprobs": logprobs, "finish_reason": finish_reason})
        };
        let mut entries = Vec::new();
        if is_chat && !std::mem::replace(&mut choice.has_begun, true) {
            entries.push(entry(json!({"role": "assistant", "content": ""}), Value::Null, None));
        }
        let delta = choice.take_delta();
        if !delta.is_empty() || !choice.logprobs.is_empty() {
            let logprobs = has_logprobs.then(|| choice.take_logprobs(is_chat));
            entries.push(entry(delta.into(), logprobs.into(), None));
        }
        if let Some(reason) = choice.finish_reason.take() {
            entries.push(entry(json!({}), Value::Null, Some(reason)));
        }
        entries.into_iter().map(|entry| self.envelope("chat.completion.chunk", vec![entry], None)).collect()
    }

    /// The chunk that follows all others when the request asked for usage.
    pub fn usage_chunk(&self, usage: Usage) -> Value {
        self.envelope("chat.completion.chunk", Vec::new(), Some(usage))
    }

    /// The whole response, where no chunk was taken.
    pub fn response(mut self, usage: Usage) -> Value {
        let entry = |(index, mut choice): (usize, Choice)| {
            let logprobs = self.has_logprobs.then(|| choice.take_logprobs(self.is_chat));
            let (key, content) =
                if self.is_chat { ("message", choice.message()) } else { ("text", choice.text.into()) };
            json!({"index": index, key: content, "logprobs": logprobs, "finish_reason": choice.finish_reason})
        };
        let entries = std::mem::take(&mut self.choices).into_iter().enumerate().map(entry).collect();
        self.envelope("chat.completion", entries, Some(usage))
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let object = if self.is_chat { chat_object } else { "text_completion" };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        body["choices"] = choices.into();
        if let Some(Usage { prompt_tokens, cached_tokens, completion_tokens }) = usage {
            body["usage"] = json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            });
        }
        body
    }
}

impl Choice {
    fn message(&self) -> Value {
        let content = (!self.text.is_empty() || self.calls.is_empty()).then_some(&self.text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = json!(self.calls);
        }
        message
    }

    fn take_delta(&mut self) -> Map<String, Value> {
        let mut delta = Map::new();
        for (key, text) in [("reasoning_content", &mut self.reasoning), ("content", &mut self.text)] {
            if !text.is_empty() {
                delta.insert(key.to_owned(), std::mem::take(text).into());
            }
        }
        if !self.calls.is_empty() {
            let numbered = |call: ToolCall| {
                self.sent_calls += 1;
                json!({"index": self.sent_calls - 1, "id": call.id, "type": "function", "function": call.function})
            };
            delta.insert("tool_calls".to_owned(), self.calls.drain(..).map(numbered).collect());
        }
        delta
    }

    fn take_logprobs(&mut self, is_chat: bool) -> Value {
        let tokens = std::mem::take(&mut self.logprobs);
        let text = |(bytes, _): &(Vec<u8>, f32)| String::from_utf8_lossy(bytes).into_owned();
        let number = |(_, logprob): &(Vec<u8>, f32)| logprob.max(LEAST_LOGPROB);
        if is_chat {
            let one = |token| json!({"token": text(token), "logprob": number(token), "bytes": token.0});
            let mut content = Vec::new();
            for token in &tokens {
                let mut entry = one(&token.chosen);
                entry["top_logprobs"] = token.top.iter().map(one).collect();
                content.push(entry);
            }
            return json!({"content": content, "refusal": null});
        }
        let top =
            |token: &TokenLogProbs| Value::from_iter(token.top.iter().map(|top| (text(top), number(top))));
        json!({
            "tokens": Value::from_iter(tokens.iter().map(|token| text(&token.chosen))),
            "token_logprobs": Value::from_iter(tokens.iter().map(|token| number(&token.chosen))),
            "top_logprobs": Value::from_iter(tokens.iter().map(top)),
            "text_offset": Value::from_iter(tokens.iter().map(|token| token.text_offset)),
        })
    }
}
