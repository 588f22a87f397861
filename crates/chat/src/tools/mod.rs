//! Tool-call parsing: tools, and the tool-call format of each model family.

mod adapt;
mod call_format;
mod cursor;
mod detect;
mod json_call;
mod lark;
mod literal;
mod read;
mod rules;
mod schema;
mod tagged;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::adapt::{adapt, is_tool_response, write_calls_as_text, write_result_as_text};
pub(crate) use self::call_format::CallFormat;
pub(crate) use self::cursor::ParseError;
pub(crate) use self::lark::Lark;
pub(crate) use self::read::{Call, Toolset};

/// A function that the model may call. It is transformers' tool dictionary, kept as given because templates print it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Tool(Value);

impl Tool {
    /// A function whose arguments follow the JSON Schema `parameters`.
    pub fn function(name: &str, description: &str, parameters: Value) -> Self {
        let function = json!({"name": name, "description": description, "parameters": parameters});
        Self(json!({"type": "function", "function": function}))
    }

    /// Constrains the arguments to the schema, even when the model is free not to call the tool.
    #[must_use]
    pub fn strict(mut self) -> Self {
        self.0["function"]["strict"] = true.into();
        self
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.0["function"]["strict"] == true
    }

    /// The function's name.
    pub fn name(&self) -> &str {
        self.0["function"]["name"].as_str().unwrap_or_default()
    }

    /// The JSON Schema of the function's arguments.
    pub fn parameters(&self) -> Option<&Value> {
        self.0["function"].get("parameters").filter(|schema| !schema.is_null())
    }
}

impl TryFrom<Value> for Tool {
    type Error = &'static str;

    fn try_from(tool: Value) -> Result<Self, Self::Error> {
        if tool["type"] == "function" && tool["function"]["name"].is_string() {
            Ok(Self(tool))
        } else {
            Err(r#"a tool must have the form {"type": "function", "function": {"name": ...}}"#)
        }
    }
}

/// Whether the model may or must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model is not shown the tools.
    None,
    /// The model decides whether to call a tool.
    #[default]
    Auto,
    /// The model must make at least one call.
    Required,
    /// The model must call this function exactly once.
    Named(String),
}
