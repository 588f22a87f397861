//! One item of a response's output, and the stream events that belong to it.

use serde_json::{Value, json};
use weftline_chat::fresh_id;

use super::tools::ClientTool;

/// The number of random characters in the id of a response or an item.
pub(super) const ID_LENGTH: usize = 24;

/// Marks an `encrypted_content` as this server's own, in which the reasoning follows as plain text. Some
/// clients send a reasoning item back only if it has that field.
pub(super) const PLAIN_REASONING_PREFIX: &str = "plain:";

/// How far a response or an item has come.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum ItemKind {
    /// The whole reasoning is delivered as the item's summary, because many clients read no other part.
    Reasoning,
    Message,
    Call {
        call_id: String,
        tool: ClientTool,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub kind: ItemKind,
    /// The reasoning, the answer, a function's arguments or a custom tool's input.
    pub text: String,
    pub status: Status,
    pub id: String,
    output_index: usize,
}

impl Item {
    /// An empty item in progress, at `output_index` in the response's output.
    pub fn new(kind: ItemKind, output_index: usize) -> Self {
        let id_prefix = match &kind {
            ItemKind::Reasoning => "rs",
            ItemKind::Message => "msg",
            ItemKind::Call { tool, .. } if tool.is_custom => "ctc",
            ItemKind::Call { .. } => "fc",
        };
        let id = format!("{id_prefix}_{}", fresh_id(ID_LENGTH));
        Self { kind, text: String::new(), status: Status::InProgress, id, output_index }
    }

    pub fn to_json(&self) -> Value {
        let text = &self.text;
        let parts: Vec<Value> = if text.is_empty() { Vec::new() } else { self.part().into_iter().collect() };
        let mut item = match &self.kind {
            ItemKind::Reasoning if text.is_empty() => json!({"type": "reasoning", "summary": parts}),
            ItemKind::Reasoning => {
                let plain = format!("{PLAIN_REASONING_PREFIX}{text}");
                json!({"type": "reasoning", "summary": parts, "encrypted_content": plain})
            }
            ItemKind::Message => json!({"type": "message", "role": "assistant", "content": parts}),
            ItemKind::Call { call_id, tool } => {
                let mut call = if tool.is_custom {
                    json!({"type": "custom_tool_call", "call_id": call_id, "name": tool.name, "input": text})
                } else {
                    json!({"type": "function_call", "call_id": call_id, "name": tool.name, "arguments": text})
                };
                if let Some(namespace) = &tool.namespace {
                    call["namespace"] = json!(namespace);
                }
                call
            }
        };
        item["id"] = json!(self.id);
        item["status"] = json!(self.status);
        item
    }

    /// The events that announce the item while it is still empty.
    pub fn added_events(&self) -> Vec<Value> {
        let mut events = vec![self.item_event("added")];
        events.extend(self.part_event("added"));
        events
    }

    /// The event that delivers more of the item's text.
    pub fn delta_event(&self, delta: &str) -> Value {
        let mut event = self.text_event("delta");
        event["delta"] = json!(delta);
        event
    }

    /// The events that end the item, each of which repeats its whole text.
    pub fn done_events(&self) -> Vec<Value> {
        let mut text_done = self.text_event("done");
        match &self.kind {
            ItemKind::Reasoning | ItemKind::Message => text_done["text"] = json!(self.text),
            ItemKind::Call { tool, .. } if tool.is_custom => text_done["input"] = json!(self.text),
            ItemKind::Call { tool, .. } => {
                text_done["name"] = json!(tool.name);
                text_done["arguments"] = json!(self.text);
            }
        }
        let mut events = vec![text_done];
        events.extend(self.part_event("done"));
        events.push(self.item_event("done"));
        events
    }

    /// The only part of the item's summary or content. A call has no parts.
    fn part(&self) -> Option<Value> {
        match self.kind {
            ItemKind::Reasoning => Some(json!({"type": "summary_text", "text": self.text})),
            ItemKind::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}))
            }
            ItemKind::Call { .. } => None,
        }
    }

    fn item_event(&self, stage: &str) -> Value {
        let kind = format!("response.output_item.{stage}");
        json!({"type": kind, "output_index": self.output_index, "item": self.to_json()})
    }

    fn part_event(&self, stage: &str) -> Option<Value> {
        let part = self.part()?;
        let subject =
            if self.kind == ItemKind::Reasoning { "reasoning_summary_part" } else { "content_part" };
        let mut event = self.inner_event(subject, stage);
        event["part"] = part;
        Some(event)
    }

    fn text_event(&self, stage: &str) -> Value {
        let subject = match &self.kind {
            ItemKind::Reasoning => "reasoning_summary_text",
            ItemKind::Message => "output_text",
            ItemKind::Call { tool, .. } if tool.is_custom => "custom_tool_call_input",
            ItemKind::Call { .. } => "function_call_arguments",
        };
        let mut event = self.inner_event(subject, stage);
        if self.kind == ItemKind::Message {
            event["logprobs"] = json!([]);
        }
        event
    }

    /// An event about something inside the item, with the fields that say where that is.
    fn inner_event(&self, subject: &str, stage: &str) -> Value {
        let kind = format!("response.{subject}.{stage}");
        let mut event = json!({"type": kind, "item_id": self.id, "output_index": self.output_index});
        match self.kind {
            ItemKind::Reasoning => event["summary_index"] = json!(0),
            ItemKind::Message => event["content_index"] = json!(0),
            ItemKind::Call { .. } => {}
        }
        event
    }
}
