//! Decides in which format a chat template's model writes tool calls.

use serde_json::json;

use super::{CallFormat, Tool, Toolset};
use crate::{ChatRequest, Message, Template, ToolCall};

const SAMPLE_NAME: &str = "sample_tool";
const SAMPLE_VALUE: &str = "sample value";
const SAMPLE_CALL_ID: &str = "sample001";

impl Template {
    /// The tool-call format of the template that renders `request`. `None` asks for the fallback.
    pub(crate) fn call_format(&self, request: &ChatRequest) -> Option<CallFormat> {
        let format = CallFormat::of_template(self.program(request).source())?;
        let is_confirmed = *self.is_call_format_confirmed.get_or_init(|| self.reads_its_own_call());
        is_confirmed.then_some(format)
    }

    /// Whether a call that the template prints parses back, in the format that its source suggests.
    ///
    /// Some families share a tag such as `<tool_call>`, and put another syntax inside it. A template that prints
    /// no call gives no evidence against the format.
    fn reads_its_own_call(&self) -> bool {
        let schema =
            json!({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]});
        let arguments = json!({"text": SAMPLE_VALUE}).to_string();
        let messages = [
            Message::user("Call the tool."),
            Message::assistant("").tool_call(ToolCall::new(SAMPLE_CALL_ID, SAMPLE_NAME, &arguments)),
            Message::tool(SAMPLE_CALL_ID, "Done."),
        ];
        let request = ChatRequest::new(messages).tool(Tool::function(SAMPLE_NAME, "A sample.", schema));
        let Some(format) = CallFormat::of_template(self.program(&request).source()) else { return true };
        let Ok(prompt) = self.render_with_folds(&request, request.messages.clone()) else { return true };
        let text = prompt.text();
        let Some(value_at) = text.find(SAMPLE_VALUE) else { return true };

        let toolset = Toolset { format, tools: request.tools, is_parallel: false, is_constrained: false };
        let opener = format.openers()[0];
        // The call starts at one of the last two openers, because `{` opens both Llama's call and its arguments.
        text[..value_at].rmatch_indices(opener).take(2).any(|(at, _)| {
            let mut calls = Vec::new();
            toolset.read(&text[at..], opener, true, &mut calls).is_ok()
                && calls[0].name == SAMPLE_NAME
                && calls[0].whole_arguments() == arguments
        })
    }
}
