//! The fields of a request that constrain its answer: OpenAI's own, and those that other servers have added.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::Grammar;
use crate::protocol::{ApiError, JsonRequest};

#[derive(Deserialize)]
struct ConstraintFields {
    response_format: Option<Value>,
    json_schema: Option<Value>,
    regex: Option<String>,
    grammar: Option<String>,
    /// SGLang's name for `grammar`.
    ebnf: Option<String>,
    #[serde(default)]
    structured_outputs: StructuredOutputs,
    // These are vLLM's older names for the fields of `structured_outputs`.
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
}

/// vLLM's object of constraints.
#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StructuredOutputs {
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    structural_tag: Option<Value>,
}

/// Takes the request's constraint, of which it may have only one.
pub(super) fn read(json: &mut JsonRequest) -> Result<Option<Grammar>, ApiError> {
    let fields: ConstraintFields = json.take()?;
    let nested = fields.structured_outputs;
    if nested.structural_tag.is_some() {
        return Err(ApiError::unsupported("structured_outputs.structural_tag", "; use `tools`"));
    }

    let mut given: Vec<(&str, Grammar)> = Vec::new();
    if let Some(format) = &fields.response_format
        && let Some(schema) = schema_of(format)?
    {
        given.push(("response_format", Grammar::JsonSchema(schema)));
    }
    let any_object = (nested.json_object == Some(true)).then(|| json!({"type": "object"}));
    for (name, schema) in [
        ("json_schema", fields.json_schema),
        ("guided_json", fields.guided_json),
        ("structured_outputs.json", nested.json),
        ("structured_outputs.json_object", any_object),
    ] {
        if let Some(schema) = schema {
            given.push((name, schema_grammar(name, schema)?));
        }
    }
    for (name, pattern) in [
        ("regex", fields.regex),
        ("guided_regex", fields.guided_regex),
        ("structured_outputs.regex", nested.regex),
    ] {
        if let Some(pattern) = pattern {
            given.push((name, Grammar::Regex(pattern)));
        }
    }
    for (name, texts) in
        [("guided_choice", fields.guided_choice), ("structured_outputs.choice", nested.choice)]
    {
        if let Some(texts) = texts {
            given.push((name, choice_grammar(name, &texts)?));
        }
    }
    for (name, source) in [
        ("grammar", fields.grammar),
        ("ebnf", fields.ebnf),
        ("guided_grammar", fields.guided_grammar),
        ("structured_outputs.grammar", nested.grammar),
    ] {
        // llama.cpp's clients send an empty grammar for none.
        if let Some(source) = source
            && !source.is_empty()
        {
            given.push((name, Grammar::Lark(source)));
        }
    }

    // A client that serves several kinds of server sends the same constraint under several names.
    given.dedup_by(|later, earlier| later.1 == earlier.1);
    if let [(first, _), (second, _), ..] = given.as_slice() {
        return Err(ApiError::invalid(first, format!("give only one of it and `{second}`")));
    }
    Ok(given.pop().map(|(_, grammar)| grammar))
}

/// The JSON Schema that a `response_format` asks for, or `None` if it asks for plain text.
fn schema_of(format: &Value) -> Result<Option<Value>, ApiError> {
    let schema =
        format["json_schema"].get("schema").or(format.get("schema")).filter(|schema| !schema.is_null());
    match (format["type"].as_str(), schema) {
        (Some("text"), _) => Ok(None),
        (Some("json_object" | "json_schema"), Some(schema)) => Ok(Some(schema.clone())),
        (Some("json_object"), None) => Ok(Some(json!({"type": "object"}))),
        _ => {
            let forms = "its `type` must be text, json_object, or json_schema with `json_schema.schema`";
            Err(ApiError::invalid("response_format", forms))
        }
    }
}

/// The grammar of the schema in the field `name`. vLLM and SGLang also take a schema as JSON text.
fn schema_grammar(name: &str, schema: Value) -> Result<Grammar, ApiError> {
    let Value::String(text) = schema else { return Ok(Grammar::JsonSchema(schema)) };
    match serde_json::from_str(&text) {
        Ok(schema) => Ok(Grammar::JsonSchema(schema)),
        Err(error) => Err(ApiError::invalid(name, format!("its text is not valid JSON: {error}"))),
    }
}

/// The grammar of exactly one of `texts`, which are the value of the field `name`.
fn choice_grammar(name: &str, texts: &[String]) -> Result<Grammar, ApiError> {
    if texts.is_empty() {
        return Err(ApiError::invalid(name, "it is empty; send at least one text"));
    }
    // A string of JSON is also a string of Lark.
    let literals: Vec<String> = texts.iter().map(|text| json!(text).to_string()).collect();
    Ok(Grammar::Lark(format!("start: {}", literals.join(" | "))))
}
