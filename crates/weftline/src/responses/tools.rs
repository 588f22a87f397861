//! Turns a request's tools into plain functions, which are all that chat templates know.
//!
//! A custom tool takes free text, so it becomes a function with one string argument. A tool in a namespace
//! gets the namespace as a prefix of its name. Built-in tools, such as `web_search`, are not offered.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::protocol::ApiError;
use crate::{ChatRequest, Tool, ToolChoice};

/// The argument that holds the input of a custom tool.
pub(super) const CUSTOM_INPUT: &str = "input";

/// The namespace of tools that instructions call by their bare names.
const DEFAULT_NAMESPACE: &str = "functions";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum ToolDefinition {
    Function {
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
        strict: Option<bool>,
    },
    Custom {
        name: String,
        description: Option<String>,
        #[serde(default)]
        format: Value,
    },
    Namespace {
        name: String,
        description: Option<String>,
        tools: Vec<Value>,
    },
    #[serde(other)]
    BuiltIn,
}

/// A tool as the client knows it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ClientTool {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// The client's tool behind each function that the model is shown.
#[derive(Clone, Debug, Default)]
pub(super) struct ToolNames(HashMap<String, ClientTool>);

impl ToolNames {
    /// The tool that the model means by `function_name`. A name that the model invented is passed on, so that
    /// the client can answer with an error.
    pub fn client_tool(&self, function_name: &str) -> ClientTool {
        match self.0.get(function_name) {
            Some(tool) => tool.clone(),
            None => ClientTool { namespace: None, name: function_name.to_owned(), is_custom: false },
        }
    }
}

/// The name under which the model sees a tool.
pub(super) fn function_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some(DEFAULT_NAMESPACE) => name.to_owned(),
        // Codex ends some namespaces with the separator.
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

/// The tools that have been read from a request.
#[derive(Default)]
pub(super) struct ToolList {
    functions: Vec<Tool>,
    names: ToolNames,
}

impl ToolList {
    /// Adds the tools in the request's list `param`.
    pub fn add_all(&mut self, definitions: Vec<Value>, param: &str) -> Result<(), ApiError> {
        for (index, definition) in definitions.into_iter().enumerate() {
            self.add(definition, None, "", &format!("{param}[{index}]"))?;
        }
        Ok(())
    }

    /// Adds one tool or namespace. `preface` goes before the tool's description.
    fn add(
        &mut self,
        definition: Value,
        namespace: Option<&str>,
        preface: &str,
        param: &str,
    ) -> Result<(), ApiError> {
        let definition =
            serde_json::from_value(definition).map_err(|error| ApiError::invalid(param, error))?;
        let describe =
            |text: Option<String>| format!("{preface}\n\n{}", text.unwrap_or_default()).trim().to_owned();
        match definition {
            ToolDefinition::Function { name, description, parameters, strict } => {
                let parameters = parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
                let mut function =
                    Tool::function(&function_name(namespace, &name), &describe(description), parameters);
                if strict == Some(true) {
                    function = function.strict();
                }
                let tool = ClientTool { namespace: namespace.map(str::to_owned), name, is_custom: false };
                self.insert(function, tool, param)
            }
            ToolDefinition::Custom { name, description, format } => {
                let parameters = custom_parameters(&format);
                let function =
                    Tool::function(&function_name(namespace, &name), &describe(description), parameters);
                let tool = ClientTool { namespace: namespace.map(str::to_owned), name, is_custom: true };
                self.insert(function, tool, param)
            }
            ToolDefinition::Namespace { .. } if namespace.is_some() => {
                Err(ApiError::invalid(param, "a namespace cannot hold another"))
            }
            ToolDefinition::Namespace { name, mut description, tools } => {
                for (index, tool) in tools.into_iter().enumerate() {
                    // The model reads the namespace's description once, with the first tool.
                    let preface = description.take().unwrap_or_default();
                    self.add(tool, Some(&name), &preface, &format!("{param}.tools[{index}]"))?;
                }
                Ok(())
            }
            ToolDefinition::BuiltIn => {
                tracing::info!(tool = param, "ignored a built-in tool of a request");
                Ok(())
            }
        }
    }

    /// A tool that is defined again keeps its first definition.
    fn insert(&mut self, function: Tool, tool: ClientTool, param: &str) -> Result<(), ApiError> {
        let name = function.name();
        match self.names.0.get(name) {
            Some(known) if *known == tool => {}
            Some(_) => return Err(ApiError::invalid(param, format!("two tools would be named `{name}`"))),
            None => {
                self.names.0.insert(name.to_owned(), tool);
                self.functions.push(function);
            }
        }
        Ok(())
    }

    /// Gives `chat` the tools, under the request's `tool_choice`.
    pub fn offer(self, chat: &mut ChatRequest, choice: Option<Value>) -> Result<ToolNames, ApiError> {
        chat.tools = self.functions;
        let Some(choice) = choice else { return Ok(self.names) };
        chat.tool_choice = match choice["type"].as_str() {
            None => read_mode(&choice)?,
            Some("function" | "custom") => ToolChoice::Named(chosen_name(&choice)?),
            Some("allowed_tools") => {
                let allowed = allowed_names(&choice["tools"])?;
                chat.tools.retain(|tool| allowed.contains(tool.name()));
                read_mode(&choice["mode"])?
            }
            Some(kind) => {
                let remedy = format!(" for the built-in tool `{kind}`; choose a function or a custom tool");
                return Err(ApiError::unsupported("tool_choice", &remedy));
            }
        };
        Ok(self.names)
    }
}

/// The schema of a custom tool's arguments. The grammar in `format` is shown to the model, and not enforced.
fn custom_parameters(format: &Value) -> Value {
    let description = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax), Some(grammar)) => format!("The whole input, in this {syntax} grammar:\n{grammar}"),
        _ => "The whole input, as plain text.".to_owned(),
    };
    let properties = json!({CUSTOM_INPUT: {"type": "string", "description": description}});
    json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT], "additionalProperties": false})
}

fn read_mode(mode: &Value) -> Result<ToolChoice, ApiError> {
    match mode.as_str() {
        Some("none") => Ok(ToolChoice::None),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        _ => {
            let forms = r#"write "none", "auto", "required" or {"type": "function", "name": ...}"#;
            Err(ApiError::invalid("tool_choice", forms))
        }
    }
}

/// The function that an object in `tool_choice` names.
fn chosen_name(choice: &Value) -> Result<String, ApiError> {
    let name = choice["name"].as_str().ok_or_else(|| ApiError::missing("tool_choice.name"))?;
    Ok(function_name(choice["namespace"].as_str(), name))
}

/// The functions in the list of a choice of type `allowed_tools`.
fn allowed_names(tools: &Value) -> Result<HashSet<String>, ApiError> {
    let tools = tools.as_array().ok_or_else(|| ApiError::missing("tool_choice.tools"))?;
    let is_offered = |tool: &&Value| tool["type"] == "function" || tool["type"] == "custom";
    tools.iter().filter(is_offered).map(chosen_name).collect()
}
