//! Rewrites a JSON Schema where llguidance would refuse too much of it, or allow too much.

use serde_json::{Map, Value, json};

/// A pattern for the start of a valid date: any day but 29 February in a year from 1 on, or any day in a leap
/// year.
const DAY: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-(?:0[13-9]|1[0-2]|02-[01]|02-2[0-8])",
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-)",
);
/// A pattern for the start of any time that is not a leap second.
const TIME: &str = "[0-9]{2}:[0-9]{2}:[0-5]";

/// Adapts `schema` and every schema within it.
pub fn adapt(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    drop_vacuous_keywords(keywords);
    narrow_dates(keywords);
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(adapt);
            }
            ("anyOf" | "allOf" | "oneOf" | "prefixItems" | "items", Value::Array(listed)) => {
                listed.iter_mut().for_each(adapt);
            }
            ("items" | "additionalItems" | "additionalProperties", one) => adapt(one),
            _ => {}
        }
    }
}

/// Removes keywords whose values allow everything, because llguidance would refuse them by name. Zod writes
/// such a `propertyNames` for every record.
fn drop_vacuous_keywords(keywords: &mut Map<String, Value>) {
    keywords.retain(|keyword, value| match keyword.as_str() {
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => true,
    });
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
    if !keywords.contains_key("pattern") {
        keywords.insert("pattern".into(), pattern.into());
    } else if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
        all.push(json!({ "pattern": pattern }));
    }
}
