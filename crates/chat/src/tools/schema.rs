//! What a tool's JSON Schema says about one argument.

use std::collections::HashSet;

use serde_json::{Value, json};
use weftline_sampling::ENFORCED_FORMATS;

use super::literal;

/// The keywords that constrain a value, besides `format`. Any other keyword is an annotation.
#[rustfmt::skip]
const CONSTRAINTS: &[&str] = &[
    "type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if",
    "then", "else", "pattern", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "multipleOf", "items", "prefixItems", "additionalItems", "unevaluatedItems",
    "minItems", "maxItems", "uniqueItems", "contains", "properties", "patternProperties",
    "additionalProperties", "unevaluatedProperties", "propertyNames", "required", "minProperties",
    "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
];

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
    /// The argument called `name`. Its schema is null if the branches of `root` disagree about it.
    pub fn of(root: &'a Value, name: &str) -> Self {
        if let Some(schema) = root["properties"].get(name) {
            return Self { schema, root };
        }
        let mut schemas = branches(root).into_iter().filter_map(|(branch, _)| branch["properties"].get(name));
        let schema = match schemas.next() {
            Some(first) if schemas.all(|other| other == first) => first,
            Some(_) => &Value::Null,
            None => &root["additionalProperties"],
        };
        Self { schema, root }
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
    schema.is_object() && other_constraint(schema, keywords).is_none()
}

/// The first keyword of `schema` that constrains a value and is not among `keywords`.
pub(super) fn other_constraint<'a>(schema: &'a Value, keywords: &[&str]) -> Option<&'a str> {
    let constrains = |keyword: &str| match keyword {
        "format" => ENFORCED_FORMATS.iter().any(|format| schema["format"] == *format),
        _ => CONSTRAINTS.contains(&keyword),
    };
    let mut present = schema.as_object()?.keys().map(String::as_str);
    present.find(|keyword| constrains(keyword) && !keywords.contains(keyword))
}

/// A tool's schema and the schemas that it combines through `$ref`, `allOf`, `anyOf` and `oneOf`, which may each
/// describe arguments. Each comes with whether it holds for every call.
pub(super) fn branches(root: &Value) -> Vec<(&Value, bool)> {
    let mut branches = vec![(root, true)];
    let mut seen = HashSet::from([std::ptr::from_ref(root)]);
    let mut next = 0;
    while let Some(&(schema, always_holds)) = branches.get(next) {
        let all = items(&schema["allOf"]).iter().chain(Parameter { schema, root }.target(schema));
        let any = items(&schema["anyOf"]).iter().chain(items(&schema["oneOf"]));
        let found = all.map(|branch| (branch, always_holds)).chain(any.map(|branch| (branch, false)));
        branches.extend(found.filter(|(branch, _)| seen.insert(std::ptr::from_ref(*branch))));
        next += 1;
    }
    branches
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
