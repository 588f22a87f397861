//! What a tool's JSON Schema says about one argument.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::literal;

/// Annotation keywords, which do not constrain a value.
pub(super) const NOTES: &[&str] =
    &["title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$comment"];

/// The schema of one argument, and the tool's whole schema, against which references resolve.
#[derive(Clone, Copy)]
pub(super) struct Parameter<'a> {
    pub schema: &'a Value,
    pub root: &'a Value,
}

/// The values of an argument that can be written as bare text, without quotes, as XML-like formats write strings.
pub(super) enum Bare<'a> {
    AnyText,
    OneOf(Vec<&'a str>),
}

impl<'a> Parameter<'a> {
    pub fn of(root: &'a Value, name: &str) -> Self {
        Self { schema: root["properties"].get(name).unwrap_or(&root["additionalProperties"]), root }
    }

    /// Converts bare text to a value. It stays a string unless the schema asks for another type.
    pub fn convert(self, text: &str) -> Value {
        let types = self.types();
        let Some(value) = literal::parse(text).filter(|value| !value.is_string()) else { return text.into() };
        let is_wanted = if types.is_empty() {
            self.schema.is_object()
        } else {
            types.contains(&type_of(&value)) || !types.contains(&"string")
        };
        if is_wanted { value } else { text.into() }
    }

    /// The JSON types that the schema allows, following unions and references, which may be circular.
    fn types(self) -> Vec<&'a str> {
        let mut types = Vec::new();
        let mut pending = vec![self.schema];
        let mut seen = HashSet::new();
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

    /// The bare text that the argument allows. `None` if only a JSON grammar can enforce its schema.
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

    /// The argument's schema as a self-contained document, including the definitions that it refers to.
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

/// Rewrites every `$ref` to point below `$defs/root`, and returns whether there was any.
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
