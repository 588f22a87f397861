//! Writes a reply as Anthropic's stream of events.
//!
//! A stream is `message_start`, then the content blocks one after another, then `message_delta` with the stop
//! reason and the usage, and `message_stop`. Each block is a start, its deltas and a stop.

use serde_json::{Value, json};

use super::response::{MessageWriter, SIGNATURE, stop_sequence, usage_object};
use crate::Part;
use crate::protocol::{CompletionEvent, Encoder, FinishReason, FinishedChoice, TotalUsage};

/// Writes the response to one request for a message.
#[derive(Debug)]
pub(super) struct MessageEncoder {
    writer: MessageWriter,
    /// The block that has started and not stopped.
    open_block: Option<BlockKind>,
    /// The index of the open block, or else of the next one.
    block_index: usize,
    /// Why the reply ended, which `message_delta` tells together with the usage.
    reason: FinishReason,
    /// The stream's events that follow from the current [`CompletionEvent`].
    events: Vec<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum BlockKind {
    Thinking,
    Text,
    ToolUse,
}

impl Encoder for MessageEncoder {
    fn fails_on_malformed_call(&self) -> bool {
        true
    }

    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value> {
        match event {
            CompletionEvent::Started { prompt_tokens, .. } => {
                // How many of these tokens were cached is not known yet. `message_delta` replaces the counts.
                let usage = TotalUsage { prompt_tokens: prompt_tokens.into(), ..TotalUsage::default() };
                self.events.push(json!({"type": "message_start", "message": self.writer.empty(usage)}));
            }
            CompletionEvent::Delta { parts, .. } => {
                for part in parts {
                    self.write_part(part);
                }
            }
            CompletionEvent::Finished { reason, .. } => {
                self.stop_block();
                self.reason = reason;
            }
            CompletionEvent::Usage(usage) => {
                let stop_reason = self.writer.stop_reason(&self.reason, usage);
                let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence(&self.reason)});
                self.events
                    .push(json!({"type": "message_delta", "delta": delta, "usage": usage_object(usage)}));
                self.events.push(json!({"type": "message_stop"}));
            }
        }
        std::mem::take(&mut self.events)
    }

    fn response(&self, choices: Vec<FinishedChoice>, usage: TotalUsage) -> Value {
        self.writer.whole(&choices[0], usage)
    }
}

impl MessageEncoder {
    pub fn new(writer: MessageWriter) -> Self {
        Self { writer, open_block: None, block_index: 0, reason: FinishReason::Eos, events: Vec::new() }
    }

    fn write_part(&mut self, part: Part) {
        match part {
            Part::Reasoning(text) => {
                if self.open_block != Some(BlockKind::Thinking) {
                    let block = json!({"type": "thinking", "thinking": "", "signature": ""});
                    self.start_block(BlockKind::Thinking, block);
                }
                self.write_delta(json!({"type": "thinking_delta", "thinking": text}));
            }
            Part::Text(text) => {
                if self.open_block != Some(BlockKind::Text) {
                    self.start_block(BlockKind::Text, json!({"type": "text", "text": ""}));
                }
                self.write_delta(json!({"type": "text_delta", "text": text}));
            }
            Part::ToolCallStart { id, name } => {
                let block = json!({"type": "tool_use", "id": id, "name": name, "input": {}});
                self.start_block(BlockKind::ToolUse, block);
            }
            Part::ToolCallArguments(text) => {
                self.write_delta(json!({"type": "input_json_delta", "partial_json": text}));
            }
            Part::ToolCall(_) | Part::ToolCallFailed => self.stop_block(),
            _ => {}
        }
    }

    fn start_block(&mut self, kind: BlockKind, block: Value) {
        self.stop_block();
        self.open_block = Some(kind);
        self.events
            .push(json!({"type": "content_block_start", "index": self.block_index, "content_block": block}));
    }

    fn write_delta(&mut self, delta: Value) {
        self.events.push(json!({"type": "content_block_delta", "index": self.block_index, "delta": delta}));
    }

    /// Stops the open block, if there is one.
    fn stop_block(&mut self) {
        let Some(kind) = self.open_block.take() else { return };
        if kind == BlockKind::Thinking {
            self.write_delta(json!({"type": "signature_delta", "signature": SIGNATURE}));
        }
        self.events.push(json!({"type": "content_block_stop", "index": self.block_index}));
        self.block_index += 1;
    }
}
