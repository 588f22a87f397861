//! Rewrites a JSON Schema where llguidance would refuse too much of it, or allow too much.
//!
//! llguidance has no `uniqueItems`, `propertyNames`, look-around or overlapping `oneOf`. Each is *relaxed*:
//! replaced by the closest keywords that llguidance has. A value of a relaxed schema must be validated once it
//! is whole.

use std::collections::{BTreeSet, VecDeque};

use serde_json::{Map, Value, json};

use super::pattern;
use super::schema_limits::{items, members, resolve};

type Keywords = Map<String, Value>;

/// The values of a JSON Schema's `format` that are enforced. Any other format is an annotation.
pub const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The keywords that constrain a value, and that are neither enforced nor validated.
pub(super) const UNSUPPORTED: [&str; 14] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// The most choices for which every list without repeats is spelled out. Four choices make 65 lists.
const MAX_PERMUTED_CHOICES: usize = 4;
const UUID: &str = "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";

/// A pattern for the start of a valid date: any day but 29 February in a year from 1 on, or any day in a leap
/// year.
const DAY: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-(?:0[13-9]|1[0-2]|02-[01]|02-2[0-8])",
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-)",
);
/// A pattern for the start of any time that is not a leap second.
const TIME: &str = "[0-9]{2}:[0-9]{2}:[0-5]";

/// A schema that llguidance can compile.
pub(super) struct Adapted {
    pub schema: Value,
    /// Whether `schema` may allow values that the original does not.
    pub is_relaxed: bool,
}

/// Adapts a schema and every schema within it. Unless `is_strict`, unsupported keywords are dropped. Otherwise
/// they stay, and llguidance refuses them by name.
pub(super) fn adapt(root: &Value, is_strict: bool) -> Adapted {
    let survey = Survey::of(root);
    let mut adapted = Adapted { schema: root.clone(), is_relaxed: false };
    // In reverse order each schema comes before the one that contains it, whose rewrite may move it.
    for path in survey.paths.iter().rev() {
        let Some(schema) = adapted.schema.pointer_mut(path) else { continue };
        if is_never(schema) {
            *schema = false.into();
        }
        let Value::Object(keywords) = schema else { continue };
        keywords.retain(|keyword, value| match keyword.as_str() {
            "deprecated" | "contentSchema" | "$vocabulary" => false,
            "$id" | "id" => !survey.has_plain_references,
            "format" => ENFORCED_FORMATS.iter().any(|format| value == format),
            "uniqueItems" => *value != false,
            // Zod writes this for every record.
            "propertyNames" => *value != json!({"type": "string"}),
            _ => is_strict || !UNSUPPORTED.contains(&keyword.as_str()),
        });
        if let Some(Value::String(source)) = keywords.get_mut("pattern") {
            *source = pattern::respell(source);
        }
        // Validation follows only plain references.
        if survey.has_plain_references || !is_strict {
            if pattern::CAN_MATCH_LOOK_AROUND || !is_strict {
                adapted.is_relaxed |= relax_pattern(keywords);
            }
            adapted.is_relaxed |= relax_one_of(keywords);
            adapted.is_relaxed |= relax_unique_items(keywords, root);
            adapted.is_relaxed |= relax_property_names(keywords, root);
        }
        narrow_dates(keywords);
    }
    adapted
}

/// The outline of `schema` down to `depth` levels: its types, choices and property names, and nothing else.
pub(super) fn outline(schema: &Value, depth: usize) -> Value {
    const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
    let mut outlined = json!({});
    if TYPES.iter().any(|name| schema["type"] == *name) {
        outlined["type"] = schema["type"].clone();
    }
    if depth == 0 {
        return outlined;
    }
    if items(&schema["enum"]).next().is_some() {
        return json!({"enum": schema["enum"]});
    }
    if schema["items"].is_object() && schema["prefixItems"].is_null() {
        outlined["items"] = outline(&schema["items"], depth - 1);
    }
    for (name, property) in members(&schema["properties"]) {
        outlined["properties"][name] = outline(property, depth - 1);
    }
    outlined["required"] = items(&schema["required"]).filter(|name| name.is_string()).cloned().collect();
    let lists_all = items(&outlined["required"])
        .filter_map(Value::as_str)
        .all(|name| outlined["properties"][name].is_object());
    if lists_all && schema["additionalProperties"] == false && schema["patternProperties"].is_null() {
        outlined["additionalProperties"] = false.into();
    }
    outlined
}

/// Whether `schema` has `"not": {}`, which is how Zod writes that no value is allowed.
pub(super) fn is_never(schema: &Value) -> bool {
    schema["not"].as_object().is_some_and(Map::is_empty)
}

/// Where the subschemas of a schema are, and how they refer to each other.
struct Survey {
    /// The JSON pointer of each subschema.
    paths: BTreeSet<String>,
    /// Whether every reference is a JSON pointer from the root, to a place that relaxing does not move.
    has_plain_references: bool,
}

impl Survey {
    fn of(root: &Value) -> Self {
        let mut survey = Self { paths: BTreeSet::new(), has_plain_references: true };
        // Each path comes with the nearest subschema around it that has an `$id`, other than the root.
        let mut pending: VecDeque<(String, Option<&Value>)> = [(String::new(), None)].into();
        while let Some((path, scope)) = pending.pop_back() {
            let Some(schema) = root.pointer(&path).filter(|schema| schema.is_object()) else { continue };
            if !survey.paths.insert(path.clone()) {
                continue;
            }
            let scope = if !path.is_empty() && schema["$id"].is_string() { Some(schema) } else { scope };
            if let Some(reference) = schema["$ref"].as_str() {
                let is_scoped = scope.is_some_and(|scope| resolve(scope, reference).is_some());
                let may_move = reference.contains("/oneOf/") || reference.contains("/propertyNames");
                if resolve(root, reference).is_some() && !is_scoped && !may_move {
                    // The target goes last, so that a subschema of the root is first reached with its scope.
                    pending.push_front((reference[1..].to_owned(), None));
                } else {
                    survey.has_plain_references = false;
                }
            }
            pending.extend(child_paths(schema, &path).into_iter().map(|child| (child, scope)));
        }
        survey
    }
}

/// The JSON pointers of the schemas directly within `schema`, which is at `path`.
fn child_paths(schema: &Value, path: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for (keyword, value) in members(schema) {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                let escaped = named.keys().map(|name| name.replace('~', "~0").replace('/', "~1"));
                paths.extend(escaped.map(|name| format!("{path}/{keyword}/{name}")));
            }
            ("anyOf" | "allOf" | "oneOf" | "prefixItems" | "items", Value::Array(listed)) => {
                paths.extend((0..listed.len()).map(|index| format!("{path}/{keyword}/{index}")));
            }
            ("items" | "additionalItems" | "additionalProperties" | "propertyNames", _) => {
                paths.push(format!("{path}/{keyword}"));
            }
            _ => {}
        }
    }
    paths
}

/// Makes a value also have to follow `schema`.
fn require(keywords: &mut Keywords, schema: Value) {
    if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
        all.push(schema);
    }
}

/// The target of `schema` if it is a reference, or else `schema` itself.
fn followed<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    schema["$ref"].as_str().and_then(|reference| resolve(root, reference)).unwrap_or(schema)
}

fn relax_pattern(keywords: &mut Keywords) -> bool {
    let Some(relaxed) = keywords.get("pattern").and_then(Value::as_str).and_then(pattern::relax) else {
        return false;
    };
    keywords.shift_remove("pattern");
    for source in relaxed {
        require(keywords, json!({ "pattern": source }));
    }
    true
}

fn relax_one_of(keywords: &mut Keywords) -> bool {
    let Some(choices) = keywords.shift_remove("oneOf") else { return false };
    require(keywords, json!({ "anyOf": choices }));
    true
}

/// If the items are choices, the list is no longer than their number. A few choices cannot repeat at all.
fn relax_unique_items(keywords: &mut Keywords, root: &Value) -> bool {
    if keywords.shift_remove("uniqueItems").is_none() {
        return false;
    }
    if let Some(item) = keywords.get("items")
        && !keywords.contains_key("prefixItems")
        && let Value::Array(choices) = &followed(item, root)["enum"]
    {
        let is_short = |choice: &Value| choice.to_string().len() <= 100;
        let is_array = keywords.get("type").is_some_and(|name| name == "array");
        let bound = if is_array && choices.len() <= MAX_PERMUTED_CHOICES && choices.iter().all(is_short) {
            json!({ "enum": lists_without_repeats(choices) })
        } else {
            json!({ "maxItems": choices.len() })
        };
        require(keywords, bound);
    }
    true
}

fn lists_without_repeats(choices: &[Value]) -> Vec<Vec<Value>> {
    let mut lists: Vec<Vec<Value>> = vec![Vec::new()];
    let mut next = 0;
    while let Some(list) = lists.get(next).cloned() {
        for choice in choices.iter().filter(|choice| !list.contains(choice)) {
            lists.push([list.as_slice(), std::slice::from_ref(choice)].concat());
        }
        next += 1;
    }
    lists
}

/// Allows only the names that match a pattern, where one can be made from the schema of the names.
fn relax_property_names(keywords: &mut Keywords, root: &Value) -> bool {
    let Some(names) = keywords.shift_remove("propertyNames") else { return false };
    // llguidance refuses two patterns that could match the same name.
    if !keywords.contains_key("patternProperties")
        && let Some(source) = name_pattern(followed(&names, root))
    {
        require(keywords, json!({"patternProperties": {source: true}, "additionalProperties": false}));
    }
    true
}

fn name_pattern(names: &Value) -> Option<String> {
    let choices = items(&names["enum"]).chain(names.get("const")).filter_map(Value::as_str);
    let choices: Vec<_> = choices.map(pattern::literal).collect();
    if !choices.is_empty() {
        return Some(format!("^(?:{})$", choices.join("|")));
    }
    if let Some(source) = names["pattern"].as_str() {
        return pattern::relax(source).map_or(Some(pattern::respell(source)), |mut relaxed| relaxed.pop());
    }
    if names["format"] == "uuid" {
        return Some(UUID.to_owned());
    }
    let least = names["minLength"].as_u64().unwrap_or(0);
    match names["maxLength"].as_u64() {
        Some(most) => Some(format!(r"^[\s\S]{{{least},{most}}}$")),
        None => (least > 0).then(|| format!(r"^[\s\S]{{{least},}}$")),
    }
}

/// Adds a pattern to the date and time formats. llguidance's own formats allow the year 0, 29 February in any
/// year, and a 60th second in any minute, all of which validators refuse.
fn narrow_dates(keywords: &mut Map<String, Value>) {
    let pattern = match keywords.get("format").and_then(Value::as_str) {
        Some("date") => format!("^{DAY}"),
        Some("time") => format!("^{TIME}"),
        Some("date-time") => format!("^{DAY}[0-9-]*[tT]{TIME}"),
        _ => return,
    };
    if keywords.contains_key("pattern") {
        require(keywords, json!({ "pattern": pattern }));
    } else {
        keywords.insert("pattern".into(), pattern.into());
    }
}
