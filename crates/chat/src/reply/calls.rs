//! Turns the tool calls of a reply into parts, either whole or piece by piece.

use super::Part;
use crate::tools::Call;
use crate::{CALL_ID_LENGTH, ToolCall, fresh_id};

/// Makes the parts of a reply's calls, and remembers how much of an unfinished call it has streamed.
#[derive(Clone, Debug, Default)]
pub(super) struct CallParts {
    /// Whether the start and the arguments of each call come before the whole call.
    pub is_streaming: bool,
    /// The id of the call that has started and not yet ended.
    started_id: Option<String>,
    /// How much of that call's arguments has been streamed.
    streamed_bytes: usize,
}

impl CallParts {
    /// Adds the parts for what is new in an unfinished call.
    pub fn progress(&mut self, call: &Call, parts: &mut Vec<Part>) {
        if self.is_streaming && !call.unclosed_arguments.is_empty() {
            self.stream(&call.name, &call.unclosed_arguments, parts);
        }
    }

    /// Adds the remaining parts of a call that has been read to its end.
    pub fn finish(&mut self, call: &Call, parts: &mut Vec<Part>) {
        let arguments = call.whole_arguments();
        if self.is_streaming {
            self.stream(&call.name, &arguments, parts);
        }
        let id = self.started_id.take().unwrap_or_else(|| fresh_id(CALL_ID_LENGTH));
        parts.push(Part::ToolCall(ToolCall::new(id, &call.name, arguments)));
    }

    /// Ends the call that has started, if there is one, as a failure.
    pub fn fail(&mut self, parts: &mut Vec<Part>) {
        if self.started_id.take().is_some() {
            parts.push(Part::ToolCallFailed);
        }
    }

    fn stream(&mut self, name: &str, arguments: &str, parts: &mut Vec<Part>) {
        if self.started_id.is_none() {
            let id = fresh_id(CALL_ID_LENGTH);
            parts.push(Part::ToolCallStart { id: id.clone(), name: name.to_owned() });
            self.started_id = Some(id);
            self.streamed_bytes = 0;
        }
        if arguments.len() > self.streamed_bytes {
            parts.push(Part::ToolCallArguments(arguments[self.streamed_bytes..].to_owned()));
            self.streamed_bytes = arguments.len();
        }
    }
}
