//! The grammar of valid calls in each form.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::form::GEMMA_QUOTE;
use super::schema::{Bare, NOTES, Parameter, items};
use super::{Form, Lark, Tool, Toolset};
use crate::{Error, Result};

/// All that a schema may say about the arguments as a whole, where they are written one by one.
const LIST_KEYWORDS: &[&str] =
    &["type", "properties", "required", "additionalProperties", "$id", "$defs", "definitions", "strict"];

const MAX_ARGUMENTS: usize = 1000;

impl Toolset {
    /// One or more calls, after the first one's opener.
    pub fn after_opener(&self, lark: &mut Lark) -> Result<String> {
        let calls = self.tools.iter().map(|tool| self.call(tool, lark)).collect::<Result<Vec<_>>>()?;
        let call = lark.rule(&calls.join(" | "));
        let opener = self.form.openers()[0];
        let (start, between, end) = match self.form {
            // Its templates take one call a turn.
            Form::Llama => return Ok(call),
            Form::Hermes | Form::Qwen | Form::MiniCpm => ("", format!("\n{opener}"), ""),
            Form::Mistral { .. } | Form::Gemma | Form::Glm => ("", opener.to_owned(), ""),
            Form::MistralList | Form::Granite => ("[", ", ".to_owned(), "]"),
            Form::Lfm => ("[", ", ".to_owned(), "]<|tool_call_end|>"),
        };
        let more =
            if self.is_parallel { format!("({} {call})*", lark.literal(&between)) } else { String::new() };
        Ok(format!("{} {call} {more} {}", lark.literal(start), lark.literal(end)))
    }

    fn call(&self, tool: &Tool, lark: &mut Lark) -> Result<String> {
        let (name, quoted) = (tool.name(), Value::from(tool.name()));
        let (start, end) = match self.form {
            Form::Hermes => (format!("\n{{\"name\": {quoted}, \"arguments\": "), "}\n</tool_call>"),
            Form::Qwen => (format!("\n<function={name}>\n"), "</function>\n</tool_call>"),
            Form::MiniCpm => (format!(" name=\"{name}\">"), "</function>"),
            Form::Glm => (name.to_owned(), "</tool_call>"),
            Form::Llama => (format!("\"name\": {quoted}, \"parameters\": "), "}"),
            Form::Mistral { ids: true } => (format!("{name}[CALL_ID]000000000[ARGS]"), ""),
            Form::Mistral { ids: false } => (format!("{name}[ARGS]"), ""),
            Form::MistralList | Form::Granite => (format!("{{\"name\": {quoted}, \"arguments\": "), "}"),
            Form::Gemma => (format!("call:{name}{{"), "}<tool_call|>"),
            Form::Lfm => (format!("{name}("), ")"),
        };
        let schema = arguments_schema(tool)?;
        let arguments = match self.form {
            Form::Qwen | Form::MiniCpm | Form::Glm => self.one_by_one(name, &schema, "", lark)?,
            Form::Gemma => self.one_by_one(name, &schema, ",", lark)?,
            Form::Lfm => self.one_by_one(name, &schema, ", ", lark)?,
            _ => lark.json(schema),
        };
        lark.check_size()?;
        Ok(format!("{} {arguments} {}", lark.literal(&start), lark.literal(end)))
    }

    /// The arguments in the schema's order, each optional unless it is required.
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
        let (mut names, mut required): (Vec<String>, _) = (keys(&root["properties"]), HashSet::new());
        for name in items(&root["required"]).iter().filter_map(Value::as_str) {
            if required.insert(name) && root["properties"].get(name).is_none() {
                names.push(name.to_owned());
            }
        }
        if names.len() > MAX_ARGUMENTS {
            return Err(Error::Request(format!("`{function}` has over {MAX_ARGUMENTS} parameters")));
        }
        if self.form == Form::Gemma {
            names.sort_by_key(|name| name.to_lowercase());
        }

        // The arguments from some place on: where none came before, and where one did.
        let (mut first, mut later) = (lark.literal(""), lark.literal(""));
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
        let (start, end) = match self.form {
            Form::Qwen => (format!("<parameter={name}>\n"), "\n</parameter>\n"),
            Form::MiniCpm => (format!("<param name=\"{name}\">"), "</param>"),
            Form::Glm => (format!("<arg_key>{name}</arg_key><arg_value>"), "</arg_value>"),
            Form::Gemma => (format!("{name}:"), ""),
            _ => (format!("{name}="), ""),
        };
        let quote = if self.form == Form::Gemma { GEMMA_QUOTE } else { "" };
        let value = match (parameter.bare().filter(|_| self.form != Form::Lfm), self.form) {
            (None, _) => {
                let schema = if parameter.schema.is_null() { json!({}) } else { parameter.standalone() };
                format!("{} {}", lark.json(schema), lark.literal(end))
            }
            (Some(Bare::OneOf(choices)), _) => {
                let choice = |choice: &&str| lark.literal(&format!("{quote}{choice}{quote}{end}"));
                choices.iter().map(choice).collect::<Vec<_>>().join(" | ")
            }
            (Some(Bare::AnyText), Form::Qwen) => format!("{} \"\\n\"", lark.until("</parameter>")),
            (Some(Bare::AnyText), Form::Glm) => lark.until(end),
            (Some(Bare::AnyText), Form::MiniCpm) => {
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

/// A tool's schema, closed to arguments that it does not name unless it says otherwise.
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
