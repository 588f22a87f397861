//! Writes the response object, whole or as a stream of numbered events.

use serde_json::{Map, Value, json};
use weftline_chat::fresh_id;

use super::item::{ID_LENGTH, Item, ItemKind, Status};
use super::output::Output;
use crate::protocol::{
    ApiError, CompletionEvent, Encoder, FinishReason, FinishedChoice, ServedModel, TotalUsage,
};
use crate::{Part, Tokenizer, openai};

/// Writes the response to one request.
#[derive(Debug)]
pub(super) struct ResponseEncoder {
    /// The response object before anything is generated.
    initial: Value,
    /// Counts the tokens of the reasoning.
    tokenizer: Tokenizer,
    /// What has been streamed. It stays empty for a whole response.
    output: Output,
    status: Status,
    next_sequence_number: u64,
}

impl Encoder for ResponseEncoder {
    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value> {
        let events = match event {
            CompletionEvent::Started { .. } => vec![
                json!({"type": "response.created", "response": self.initial}),
                json!({"type": "response.in_progress", "response": self.initial}),
            ],
            CompletionEvent::Delta { parts, .. } => {
                for part in &parts {
                    self.output.push(part);
                }
                self.output.take_events()
            }
            CompletionEvent::Finished { reason, .. } => {
                self.status = final_status(&reason);
                self.output.close(self.status);
                self.output.take_events()
            }
            CompletionEvent::Usage(usage) => {
                let kind = if self.status == Status::Incomplete {
                    "response.incomplete"
                } else {
                    "response.completed"
                };
                vec![json!({"type": kind, "response": self.finished(&self.output, self.status, usage)})]
            }
        };
        self.numbered(events)
    }

    fn failure_chunks(&mut self, error: &ApiError) -> Vec<Value> {
        // The API's reference puts the fields in the event itself, and OpenAI's clients read them from `error`.
        let mut event = openai::error_body(error);
        event["type"] = json!("error");
        event["code"] = json!(error.code);
        event["message"] = json!(error.message);
        event["param"] = json!(error.param);

        // A response's error takes its code from a short list.
        let code = if error.status < 500 { "invalid_prompt" } else { "server_error" };
        self.output.close(Status::Incomplete);
        let mut response = self.with_output(&self.output, Status::Failed);
        response["error"] = json!({"code": code, "message": error.message});
        self.numbered(vec![event, json!({"type": "response.failed", "response": response})])
    }

    fn response(&self, choices: Vec<FinishedChoice>, usage: TotalUsage) -> Value {
        let FinishedChoice { message, reason, .. } = &choices[0];
        let reasoning = message.reasoning_content.clone().unwrap_or_default();
        let mut parts = vec![Part::Reasoning(reasoning), Part::Text(message.text().to_owned())];
        parts.extend(message.tool_calls.iter().cloned().map(Part::ToolCall));

        let mut output = self.output.clone();
        for part in &parts {
            output.push(part);
        }
        let status = final_status(reason);
        output.close(status);
        self.finished(&output, status, usage)
    }
}

impl ResponseEncoder {
    pub fn new(served: &ServedModel, echoed_fields: Map<String, Value>, output: Output) -> Self {
        let mut initial = json!({
            "id": format!("resp_{}", fresh_id(ID_LENGTH)),
            "object": "response",
            "created_at": seconds_since_1970(),
            "completed_at": null,
            "status": Status::InProgress,
            "error": null,
            "incomplete_details": null,
            "model": served.name(),
            "output": [],
            "usage": null,
            "background": false,
            "previous_response_id": null,
            "store": false,
            "truncation": "disabled",
        });
        for (name, value) in echoed_fields {
            initial[name] = value;
        }
        Self {
            initial,
            tokenizer: served.model().tokenizer().clone(),
            output,
            status: Status::InProgress,
            next_sequence_number: 0,
        }
    }

    fn with_output(&self, output: &Output, status: Status) -> Value {
        let mut response = self.initial.clone();
        response["status"] = json!(status);
        response["output"] = output.items().iter().map(Item::to_json).collect();
        response
    }

    /// The response object once the reply has ended.
    fn finished(&self, output: &Output, status: Status, usage: TotalUsage) -> Value {
        let mut response = self.with_output(output, status);
        if status == Status::Incomplete {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            response["completed_at"] = json!(seconds_since_1970());
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens(output).min(usage.generated_tokens)},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        });
        response
    }

    /// The length of the reasoning when it is tokenized again, since parts do not tell how many tokens they were.
    fn reasoning_tokens(&self, output: &Output) -> u64 {
        let reasoning = output.items().iter().filter(|item| item.kind == ItemKind::Reasoning);
        reasoning.map(|item| self.tokenizer.encode(&item.text).len() as u64).sum()
    }

    fn numbered(&mut self, mut events: Vec<Value>) -> Vec<Value> {
        for event in &mut events {
            event["sequence_number"] = json!(self.next_sequence_number);
            self.next_sequence_number += 1;
        }
        events
    }
}

fn final_status(reason: &FinishReason) -> Status {
    if *reason == FinishReason::Length { Status::Incomplete } else { Status::Completed }
}

fn seconds_since_1970() -> u64 {
    web_time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
