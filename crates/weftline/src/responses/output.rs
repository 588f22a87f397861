//! Groups the parts of a reply into output items, for whole responses and streams alike.

use serde_json::Value;

use super::item::{Item, ItemKind, Status};
use super::recent_items::RecentItems;
use super::tools::{CUSTOM_INPUT, ToolNames};
use crate::{Part, ToolCall};

/// The output of one response so far. Only the last item can be in progress.
#[derive(Clone, Debug)]
pub(super) struct Output {
    items: Vec<Item>,
    /// The stream events that have not been taken yet.
    events: Vec<Value>,
    tool_names: ToolNames,
    /// Whether each finished item joins the [`RecentItems`].
    keeps_items: bool,
}

impl Output {
    pub fn new(tool_names: ToolNames, keeps_items: bool) -> Self {
        Self { items: Vec::new(), events: Vec::new(), tool_names, keeps_items }
    }

    pub fn items(&self) -> &[Item] {
        &self.items
    }

    /// The stream events since the last call, without their sequence numbers.
    pub fn take_events(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.events)
    }

    pub fn push(&mut self, part: &Part) {
        match part {
            Part::Reasoning(text) => self.push_text(ItemKind::Reasoning, text),
            Part::Text(text) => self.push_text(ItemKind::Message, text),
            Part::ToolCallStart { id, name } => {
                self.close(Status::Completed);
                // A custom tool's input is a string inside the arguments, so such a call waits until it is whole.
                let tool = self.tool_names.client_tool(name);
                if !tool.is_custom {
                    self.open(ItemKind::Call { call_id: id.clone(), tool });
                }
            }
            Part::ToolCallArguments(text) => self.append(text),
            Part::ToolCallFailed => self.close(Status::Incomplete),
            Part::ToolCall(call) => self.finish_call(call),
            _ => {}
        }
    }

    /// Ends the item in progress, if there is one.
    pub fn close(&mut self, status: Status) {
        if let Some(item) = in_progress(&mut self.items) {
            item.status = status;
            self.events.extend(item.done_events());
            if self.keeps_items {
                RecentItems::shared().insert(&item.id, item.to_json().to_string());
            }
        }
    }

    fn push_text(&mut self, kind: ItemKind, text: &str) {
        if text.is_empty() {
            return;
        }
        if in_progress(&mut self.items).is_none_or(|item| item.kind != kind) {
            self.open(kind);
        }
        self.append(text);
    }

    /// Ends a call whose arguments were streamed, or else adds the whole call.
    fn finish_call(&mut self, call: &ToolCall) {
        let tool = self.tool_names.client_tool(&call.function.name);
        let arguments = &call.function.arguments;
        let text = if tool.is_custom { custom_input(arguments) } else { arguments.clone() };
        let kind = ItemKind::Call { call_id: call.id.clone(), tool };
        if in_progress(&mut self.items).is_none_or(|item| item.kind != kind) {
            self.open(kind);
            self.append(&text);
        }
        self.close(Status::Completed);
    }

    fn open(&mut self, kind: ItemKind) {
        self.close(Status::Completed);
        let item = Item::new(kind, self.items.len());
        self.events.extend(item.added_events());
        self.items.push(item);
    }

    /// Adds text to the item in progress, if there is one.
    fn append(&mut self, text: &str) {
        if let Some(item) = in_progress(&mut self.items) {
            item.text.push_str(text);
            self.events.push(item.delta_event(text));
        }
    }
}

fn in_progress(items: &mut [Item]) -> Option<&mut Item> {
    items.last_mut().filter(|item| item.status == Status::InProgress)
}

/// The input of a custom tool. If the model wrote other arguments than that one string, the tool gets their JSON.
fn custom_input(arguments: &str) -> String {
    if let Ok(Value::Object(fields)) = serde_json::from_str(arguments)
        && fields.len() == 1
        && let Some(Value::String(input)) = fields.get(CUSTOM_INPUT)
    {
        return input.clone();
    }
    arguments.to_owned()
}
