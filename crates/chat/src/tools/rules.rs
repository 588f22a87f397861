//! The grammar of valid tool calls in each format.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::call_format::GEMMA_QUOTE;
use super::schema::{Bare, NOTES, Parameter, items};
use super::{CallFormat, Lark, Tool, Toolset};
use crate::{Error, Result};

/// The keywords allowed at the top of a tool's schema, in formats that write arguments one by one.
const LIST_KEYWORDS: &[&str] =
    &["type", "properties", "required", "additionalProperties", "$id", "$defs", "definitions", "strict"];

const MAX_ARGUMENTS: usize = 1000;

impl Toolset {
    /// The grammar of one or more calls, without the opener of the first.
    pub fn after_opener(&self, lark: &mut Lark) -> Result<String> {
        let calls = self.tools.iter().map(|tool| self.call(tool, lark)).collect::<Result<Vec<_>>>()?;
        let call = lark.rule(&calls.join(" | "));
        let opener = self.format.openers()[0];
        let (start, between, end) = match self.format {
            // Llama's templates accept only one call per turn.
            CallFormat::Llama => return Ok(call),
            CallFormat::Hermes | CallFormat::Qwen | CallFormat::MiniCpm => ("", format!("\n{opener}"), ""),
            CallFormat::Mistral { .. } | CallFormat::Gemma | CallFormat::Glm => ("", opener.to_owned(), ""),
            CallFormat::MistralList | CallFormat::Granite => ("[", ", ".to_owned(), "]"),
            CallFormat::Lfm => ("[", ", ".to_owned(), "]<|tool_call_end|>"),
        };
        let more =
            if self.is_parallel { format!("({} {call})*", lark.literal(&between)) } else { String::new() };
        Ok(format!("{} {call} {more} {}", lark.literal(start), lark.literal(end)))
    }

    fn call(&self, tool: &Tool, lark: &mut Lark) -> Result<String> {
        let name = tool.name();
        let quoted = Value::from(tool.name());
        let (start, end) = match self.format {
            CallFormat::Hermes => (format!("\n{{\"name\": {quoted}, \"arguments\": "), "}\n</tool_call>"),
            CallFormat::Qwen => (format!("\n<function={name}>\n"), "</function>\n</tool_call>"),
            CallFormat::MiniCpm => (format!(" name=\"{name}\">"), "</function>"),
            CallFormat::Glm => (name.to_owned(), "</tool_call>"),
            CallFormat::Llama => (format!("\"name\": {quoted}, \"parameters\": "), "}"),
            CallFormat::Mistral { ids: true } => (format!("{name}[CALL_ID]000000000[ARGS]"), ""),
            CallFormat::Mistral { ids: false } => (format!("{name}[ARGS]"), ""),
            CallFormat::MistralList | CallFormat::Granite => {
                (format!("{{\"name\": {quoted}, \"arguments\": "), "}")
            }
            CallFormat::Gemma => (format!("call:{name}{{"), "}<tool_call|>"),
            CallFormat::Lfm => (format!("{name}("), ")"),
        };
        let schema = arguments_schema(tool)?;
        let arguments = match self.format {
            CallFormat::Qwen | CallFormat::MiniCpm | CallFormat::Glm => {
                self.one_by_one(name, &schema, "", lark)?
            }
            CallFormat::Gemma => self.one_by_one(name, &schema, ",", lark)?,
            CallFormat::Lfm => self.one_by_one(name, &schema, ", ", lark)?,
            _ => lark.json(schema),
        };
        lark.check_size()?;
        Ok(format!("{} {arguments} {}", lark.literal(&start), lark.literal(end)))
    }

    /// The grammar of the arguments in the schema's order. Each is optional unless the schema requires it.
    fn one_by_one(&self, function: &str, root: &Value, separator: &str, lark: &mut Lark) -> Result<String> {
        let keys = |map: &Value| map.as_object().into_iter().flat_map(|map| map.keys().cloned()).collect();
        let keywords: Vec<String> = keys(root);
        let is_known = |keyword: &str| LIST_KEYWORDS.contains(&keyword) || NOTES.contains(&keyword);
        if let Some(keyword) = keywords.iter().find(|keyword| !is_known(keyword)) {
            return Err(Error::Request(format!(
                "this model's calls cannot be held to `{keyword}` at the top of the parameters of \
                 `{function}`; move it into a property"
            )));
        }
        let mut names: Vec<String> = keys(&root["properties"]);
        let mut required = HashSet::new();
        for name in items(&root["required"]).iter().filter_map(Value::as_str) {
            if required.insert(name) && root["properties"].get(name).is_none() {
                names.push(name.to_owned());
            }
        }
        if names.len() > MAX_ARGUMENTS {
            return Err(Error::Request(format!("`{function}` has over {MAX_ARGUMENTS} parameters")));
        }
        if self.format == CallFormat::Gemma {
            names.sort_by_key(|name| name.to_lowercase());
        }

        // Both rules match the remaining arguments: `first` if none came before, and `later` after another one.
        let mut first = lark.literal("");
        let mut later = lark.literal("");
        let separator = lark.literal(separator);
        for name in names.iter().rev() {
            let argument = self.one_argument(name, Parameter::of(root, name), lark);
            let argument = lark.rule(&argument);
            lark.check_size()?;
            let (or_skip, maybe) = if required.contains(name.as_str()) {
                (String::new(), "")
            } else {
                (format!("| {first}"), "?")
            };
            first = lark.rule(&format!("{argument} {later} {or_skip}"));
            later = lark.rule(&format!("({separator} {argument}){maybe} {later}"));
        }
        Ok(first)
    }

    fn one_argument(&self, name: &str, parameter: Parameter, lark: &mut Lark) -> String {
        let (start, end) = match self.format {
            CallFormat::Qwen => (format!("<parameter={name}>\n"), "\n</parameter>\n"),
            CallFormat::MiniCpm => (format!("<param name=\"{name}\">"), "</param>"),
            CallFormat::Glm => (format!("<arg_key>{name}</arg_key><arg_value>"), "</arg_value>"),
            CallFormat::Gemma => (format!("{name}:"), ""),
            _ => (format!("{name}="), ""),
        };
        let quote = if self.format == CallFormat::Gemma { GEMMA_QUOTE } else { "" };
        let value = match (parameter.bare().filter(|_| self.format != CallFormat::Lfm), self.format) {
            (None, _) => {
                let schema = if parameter.schema.is_null() { json!({}) } else { parameter.standalone() };
                format!("{} {}", lark.json(schema), lark.literal(end))
            }
            (Some(Bare::OneOf(choices)), _) => {
                let choice = |choice: &&str| lark.literal(&format!("{quote}{choice}{quote}{end}"));
                choices.iter().map(choice).collect::<Vec<_>>().join(" | ")
            }
            (Some(Bare::AnyText), CallFormat::Qwen) => format!("{} \"\\n\"", lark.until("</parameter>")),
            (Some(Bare::AnyText), CallFormat::Glm) => lark.until(end),
            (Some(Bare::AnyText), CallFormat::MiniCpm) => {
                format!(
                    "(/[^<]+/? | {} {}) {}",
                    lark.literal("<![CDATA["),
                    lark.until("]]>"),
                    lark.literal(end)
                )
            }
            (Some(Bare::AnyText), _) => {
                let or_null = if parameter.allows_null() { "| \"null\"" } else { "" };
                format!("{} {} {or_null}", lark.literal(quote), lark.until(quote))
            }
        };
        format!("{} ({value})", lark.literal(&start))
    }
}

/// A tool's schema, with `additionalProperties: false` as the default if it lists all its arguments.
fn arguments_schema(tool: &Tool) -> Result<Value> {
    let mut schema = tool.parameters().cloned().unwrap_or_else(|| json!({"properties": {}}));
    let lists_all = schema["properties"].is_object()
        && items(&schema["required"])
            .iter()
            .all(|name| schema["properties"].get(name.as_str().unwrap_or("")).is_some());
    let map = schema.as_object_mut().filter(|map| map.get("type").is_none_or(|kind| kind == "object"));
    let Some(map) = map else {
        return Err(Error::Request(format!(
            "the parameters of `{}` must be a schema of type object",
            tool.name()
        )));
    };
    map.insert("type".to_owned(), "object".into());
    if lists_all && !["allOf", "anyOf", "oneOf", "$ref"].iter().any(|&keyword| map.contains_key(keyword)) {
        map.entry("additionalProperties").or_insert(false.into());
    }
    Ok(schema)
}
