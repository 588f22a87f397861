//! Reads a request's `tools` and `tool_choice`.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::protocol::{ApiError, JsonRequest};
use crate::{ChatRequest, Tool, ToolChoice};

#[derive(Deserialize)]
struct ToolFields {
    #[serde(default)]
    tools: Vec<ToolDefinition>,
    tool_choice: Option<Choice>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name` and `input_schema`")]
struct ToolDefinition {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `type`")]
struct Choice {
    #[serde(rename = "type")]
    kind: ChoiceKind,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ChoiceKind {
    Auto,
    Any,
    Tool,
    None,
}

/// Takes `tools` and `tool_choice`, and gives them to `chat`.
///
/// Anthropic's built-in tools, such as web search, are left out, because only its own models know them. Claude
/// Code offers some unasked, so they do not fail a request, not even when `tool_choice` demands one.
pub(super) fn read(json: &mut JsonRequest, chat: &mut ChatRequest) -> Result<(), ApiError> {
    let fields: ToolFields = json.take()?;
    let mut built_in_tools = Vec::new();
    for (index, definition) in fields.tools.into_iter().enumerate() {
        if definition.is_built_in() {
            built_in_tools.push(definition);
        } else {
            chat.tools.push(definition.into_tool(&format!("tools[{index}]"))?);
        }
    }
    if !built_in_tools.is_empty() {
        let count = built_in_tools.len();
        tracing::warn!(target: "weftline::ignored", count, "left out Anthropic's built-in tools");
    }

    let Some(choice) = fields.tool_choice else { return Ok(()) };
    chat.parallel_tool_calls = choice.disable_parallel_tool_use.map(|is_disabled| !is_disabled);
    chat.tool_choice = match choice.kind {
        ChoiceKind::Auto => ToolChoice::Auto,
        ChoiceKind::None => ToolChoice::None,
        ChoiceKind::Any if chat.tools.is_empty() && !built_in_tools.is_empty() => ToolChoice::Auto,
        ChoiceKind::Any => ToolChoice::Required,
        ChoiceKind::Tool => {
            let name = choice.name.ok_or_else(|| ApiError::missing("tool_choice.name"))?;
            let is_built_in = built_in_tools.iter().any(|tool| tool.name.as_ref() == Some(&name));
            if is_built_in { ToolChoice::Auto } else { ToolChoice::Named(name) }
        }
    };
    Ok(())
}

impl ToolDefinition {
    /// A built-in tool has a versioned type, such as `web_search_20250305`, in place of a schema.
    fn is_built_in(&self) -> bool {
        let is_custom = matches!(self.kind.as_deref(), None | Some("custom" | "function"));
        !is_custom && self.input_schema.is_none()
    }

    fn into_tool(self, param: &str) -> Result<Tool, ApiError> {
        let name = self.name.ok_or_else(|| ApiError::missing(&format!("{param}.name")))?;
        let schema = self.input_schema.ok_or_else(|| ApiError::missing(&format!("{param}.input_schema")))?;
        let tool = Tool::function(&name, &self.description.unwrap_or_default(), schema.into());
        Ok(if self.strict == Some(true) { tool.strict() } else { tool })
    }
}
