//! What a tool's JSON Schema says about one argument.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::literal;

/// Keywords that only describe.
pub(super) const NOTES: &[&str] =
    &["title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$comment"];

/// The schema of one argument, within the schema of all of them.
#[derive(Clone, Copy)]
pub(super) struct Parameter<'a> {
    pub schema: &'a Value,
    pub root: &'a Value,
}

/// How a grammar can allow an argument as bare text, the way that XML-like forms write strings.
pub(super) enum Bare<'a> {
    AnyText,
    OneOf(Vec<&'a str>),
}

impl<'a> Parameter<'a> {
    pub fn of(root: &'a Value, name: &str) -> Self {
        Self { schema: root["properties"].get(name).unwrap_or(&root["additionalProperties"]), root }
    }

    /// The value of bare text. It stays a string unless the schema asks for another type.
    pub fn convert(self, text: &str) -> Value {
        let types = self.types();
        let is_wanted = |value: &Value| match types.is_empty() {
            true => self.schema.is_object() && !value.is_string(),
            false => !value.is_string() && (types.contains(&type_of(value)) || !types.contains(&"string")),
        };
        literal::parse(text).filter(is_wanted).unwrap_or_else(|| text.into())
    }

    /// The types that it names, through any unions and references, which may be circular.
    fn types(self) -> Vec<&'a str> {
        let (mut types, mut pending, mut seen) = (Vec::new(), vec![self.schema], HashSet::new());
        while let Some(schema) = pending.pop() {
            if !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            let named = one_or_many(&schema["type"]).iter().filter_map(Value::as_str);
            types.extend(named.map(|name| if name == "integer" { "number" } else { name }));
            types.extend(items(&schema["enum"]).iter().chain(schema.get("const")).map(type_of));
            pending.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|union| items(&schema[union])));
            pending.extend(self.target(schema));
        }
        types
    }

    fn target(self, schema: &Value) -> Option<&'a Value> {
        self.root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    /// `None` if only JSON can hold the argument to its schema.
    pub fn bare(self) -> Option<Bare<'a>> {
        let schema =
            self.target(self.schema).filter(|_| has_only(self.schema, &["$ref"])).unwrap_or(self.schema);
        let is_text_or_null = |schema: &Value| {
            let types = one_or_many(&schema["type"]);
            has_only(schema, &["type"]) && types.iter().all(|name| name == "string" || name == "null")
        };
        let is_union = has_only(schema, &["anyOf"]) && items(&schema["anyOf"]).iter().all(is_text_or_null);
        let types = self.types();
        if !types.contains(&"string") {
            None
        } else if is_text_or_null(schema) || is_union {
            Some(Bare::AnyText)
        } else if has_only(schema, &["type", "enum"]) && types.iter().all(|&name| name == "string") {
            let is_plain = |text: &&str| !text.contains('<');
            let choices = schema["enum"].as_array()?.iter().map(|choice| choice.as_str().filter(is_plain));
            choices.collect::<Option<Vec<_>>>().filter(|choices| !choices.is_empty()).map(Bare::OneOf)
        } else {
            None
        }
    }

    pub fn allows_null(self) -> bool {
        self.types().contains(&"null")
    }

    /// Its schema as a document of its own, with what it refers to.
    pub fn standalone(self) -> Value {
        let mut schema = self.schema.clone();
        if !move_references(&mut schema) {
            return schema;
        }
        let mut root = self.root.clone();
        move_references(&mut root);
        // An `$id` would make the moved references relative to the copy of the root.
        if let Some(root) = root.as_object_mut() {
            root.shift_remove("$id");
        }
        json!({"allOf": [schema], "$defs": {"root": root}})
    }
}

/// Points every reference below `$defs/root`, and tells whether there was one.
fn move_references(schema: &mut Value) -> bool {
    let mut found = false;
    if let Some(Value::String(path)) = schema.get_mut("$ref") {
        *path = path.replacen('#', "#/$defs/root", 1);
        found = true;
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| found |= move_references(item)),
        Value::Object(map) => map.values_mut().for_each(|item| found |= move_references(item)),
        _ => {}
    }
    found
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_known = |key: &String| keywords.contains(&key.as_str()) || NOTES.contains(&key.as_str());
    schema.as_object().is_some_and(|schema| schema.keys().all(is_known))
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn one_or_many(value: &Value) -> &[Value] {
    if value.is_string() { std::slice::from_ref(value) } else { items(value) }
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
