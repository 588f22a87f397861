//! Writes the responses of `/api/chat` and `/api/generate`. A whole response has the form of a stream's last line.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::context;
use crate::protocol::{
    CompletionEvent, Encoder, FinishReason, FinishedChoice, LogProb, TokenLogProbs, TotalUsage,
};
use crate::{Message, ToolCall, Usage};

/// Stands for a log-probability of negative infinity, which JSON cannot hold.
const LOWEST_LOG_PROB: f32 = -9999.0;

/// The route whose response is written.
#[derive(Debug)]
pub(super) enum Shape {
    /// The reply is in `message`.
    Chat,
    /// The reply is in `response`. If the prompt is a conversation, its `history` and the reply become `context`.
    Generate { history: Option<Vec<Message>> },
}

#[derive(Debug)]
pub(super) struct ResponseEncoder {
    shape: Shape,
    model: String,
    started: Instant,
    /// What a stream has delivered so far.
    streamed: Message,
}

impl ResponseEncoder {
    pub fn new(shape: Shape, model: &str) -> Self {
        Self { shape, model: model.to_owned(), started: Instant::now(), streamed: Message::assistant("") }
    }

    /// The response to a request that only loads or unloads its model.
    pub fn empty_response(&self, done_reason: &str) -> Value {
        let mut line = self.line(&Message::assistant(""), &[]);
        line["done"] = true.into();
        line["done_reason"] = done_reason.into();
        line
    }

    /// The line that delivers `piece`, which is the next part of the reply or all of it.
    fn line(&self, piece: &Message, log_probs: &[TokenLogProbs]) -> Value {
        let mut line = json!({"model": self.model, "created_at": Timestamp::now().to_string()});
        let holder = match self.shape {
            Shape::Chat => {
                line["message"] = json!({"role": "assistant", "content": piece.text()});
                &mut line["message"]
            }
            Shape::Generate { .. } => {
                line["response"] = piece.text().into();
                &mut line
            }
        };
        if let Some(reasoning) = &piece.reasoning_content {
            holder["thinking"] = reasoning.as_str().into();
        }
        if !piece.tool_calls.is_empty() {
            let indexed_calls = piece.tool_calls.iter().zip(self.streamed.tool_calls.len()..);
            holder["tool_calls"] = indexed_calls.map(|(call, index)| encode_call(call, index)).collect();
        }
        if !log_probs.is_empty() {
            line["logprobs"] = log_probs.iter().map(encode_position).collect();
        }
        line["done"] = false.into();
        line
    }

    /// Makes `line` the last one of the response, whose whole reply is `reply`.
    fn finish(&self, mut line: Value, reply: &Message, reason: &FinishReason, usage: &Usage) -> Value {
        line["done"] = true.into();
        line["done_reason"] = if *reason == FinishReason::Length { "length" } else { "stop" }.into();
        if let Shape::Generate { history: Some(history) } = &self.shape {
            line["context"] = context::encode(&[history.as_slice(), std::slice::from_ref(reply)].concat());
        }
        line["total_duration"] = nanoseconds(self.started.elapsed()).into();
        // The server loads a model before a protocol sees the request, so the durations leave that out.
        line["load_duration"] = 0.into();
        line["prompt_eval_count"] = usage.prompt_tokens.into();
        line["prompt_eval_cached_count"] = usage.cached_tokens.into();
        line["prompt_eval_duration"] = nanoseconds(usage.prefill).into();
        line["eval_count"] = usage.generated_tokens.into();
        line["eval_duration"] = nanoseconds(usage.decode).into();
        line
    }
}

impl Encoder for ResponseEncoder {
    /// A call's arguments are an object in this API, so a call is sent only when it is whole.
    fn streams_calls(&self) -> bool {
        false
    }

    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value> {
        let nothing = Message::assistant("");
        match event {
            CompletionEvent::Delta { parts, log_probs, .. } => {
                let mut piece = nothing.clone();
                for part in &parts {
                    piece.push(part);
                }
                if piece == nothing && log_probs.is_empty() {
                    return Vec::new();
                }
                let line = self.line(&piece, &log_probs);
                for part in &parts {
                    self.streamed.push(part);
                }
                vec![line]
            }
            CompletionEvent::Finished { reason, usage, .. } => {
                vec![self.finish(self.line(&nothing, &[]), &self.streamed, &reason, &usage)]
            }
            CompletionEvent::Started { .. } | CompletionEvent::Usage(_) => Vec::new(),
        }
    }

    fn response(&self, choices: Vec<FinishedChoice>, _total: TotalUsage) -> Value {
        let choice = &choices[0];
        let line = self.line(&choice.message, &choice.log_probs);
        self.finish(line, &choice.message, &choice.reason, &choice.usage)
    }
}

/// A duration as Ollama writes it. It is never 0, because clients divide by it.
pub(super) fn nanoseconds(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX).max(1)
}

fn encode_call(call: &ToolCall, index: usize) -> Value {
    let arguments = call.function.arguments_object();
    json!({"id": call.id, "function": {"index": index, "name": call.function.name, "arguments": arguments}})
}

fn encode_position(position: &TokenLogProbs) -> Value {
    let mut entry = encode_log_prob(&position.sampled);
    if !position.top.is_empty() {
        entry["top_logprobs"] = position.top.iter().map(encode_log_prob).collect();
    }
    entry
}

fn encode_log_prob(token: &LogProb) -> Value {
    json!({
        "token": String::from_utf8_lossy(&token.bytes),
        "logprob": token.value.max(LOWEST_LOG_PROB),
        "bytes": token.bytes,
    })
}
