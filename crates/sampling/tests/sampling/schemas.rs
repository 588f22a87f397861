//! JSON Schemas as Zod, Pydantic and MCP servers write them.

use serde_json::{Value, json};
use weftline_sampling::Grammar;

use crate::grammars::{accepts, assert_language, compile};

fn assert_steered(schema: Value, valid: &[&str], invalid: &[&str]) {
    assert_language(&Grammar::JsonSchema(schema), valid, invalid);
}

fn string(pattern: &str) -> Value {
    json!({"type": "string", "pattern": pattern})
}

#[test]
fn annotations_and_unknown_formats_constrain_nothing() {
    let path =
        json!({"$id": "path", "type": "string", "format": "path", "deprecated": true, "contentSchema": {}});
    let item = json!({"$id": "item", "$ref": "#/$defs/path"});
    let schema = json!({"$id": "list", "type": "array", "items": item, "$defs": {"path": path}});
    assert_steered(schema, &[r#"["a b"]"#], &["[1]"]);
    assert_steered(json!({"anyOf": [{"not": {}}, {"type": "integer"}]}), &["1"], &["null"]);
    assert_steered(string(r"^\<[^[\]]$"), &[r#""<a""#], &[r#""<[""#]);
}

#[test]
fn a_discriminated_union_of_references_is_enforced() {
    let kind =
        |name: &str| json!({"type": "object", "properties": {"k": {"const": name}}, "required": ["k"]});
    let choices = json!([{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}]);
    let schema = json!({"oneOf": choices, "$defs": {"a": kind("a"), "b": kind("b")}});
    assert_steered(schema, &[r#"{"k":"a"}"#, "{\n  \"k\": \"b\"\n}"], &[r#"{"k":"c"}"#]);
}

#[test]
fn the_masks_steer_where_they_can() {
    let set = json!({"type": "array", "uniqueItems": true, "items": {"enum": [1, 2, 3]}});
    assert_steered(set, &["[]", "[3, 1, 2]"], &["[1,1]"]);

    let record = |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}});
    for names in [json!({"enum": ["a", "b."]}), json!({"maxLength": 2}), json!({"pattern": "^[ab]"})] {
        assert_steered(record(names), &[r#"{"b.":1,"a":2}"#], &[r#"{"xyz":1}"#, r#"{"a":"b"}"#]);
    }

    let mut email =
        string(r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$");
    email["format"] = "email".into();
    assert_steered(email, &[r#""a.b@c.de""#], &[r#"".a@c.de""#, r#""a..b@c.de""#]);
    assert_steered(string(r"^(?=.*\d)(?=.*[A-Z]).{3}$"), &[r#""a1B""#], &[r#""abB""#, r#""a1b""#]);
    assert_steered(string("^(?=a)..$|^b$"), &[r#""ax""#, r#""b""#], &[r#""c""#]);

    let either =
        json!({"oneOf": [{"type": "integer", "multipleOf": 2}, {"type": "integer", "multipleOf": 3}]});
    assert_steered(either, &["4", "62"], &["6", "5"]);
}

#[test]
fn a_value_that_breaks_its_schema_is_an_error_that_names_the_keyword() {
    let set = json!({"type": "array", "uniqueItems": true});
    let cases = [
        (set.clone(), r#"[1,"1"]"#, "[1,1.0]", "uniqueItems"),
        (
            json!({"anyOf": [set, {"type": "null"}]}),
            "null",
            r#"[{"a":1,"b":2},{"b":2,"a":1}]"#,
            "uniqueItems",
        ),
        (
            json!({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
            r#"{"a":1}"#,
            r#"{"a":1,"b":1}"#,
            "oneOf",
        ),
        (json!({"oneOf": [{"format": "date"}, string("^2")]}), r#""1999-01-01""#, r#""2001-01-01""#, "oneOf"),
        (json!({"propertyNames": {"format": "ipv4"}}), r#"{"1.2.3.4":1}"#, r#"{"1.2.3":1}"#, "propertyNames"),
        (string(r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"), r#""-1.5""#, r#""-.""#, "pattern"),
        (string(r"^(.)\1\b"), r#""aa b""#, r#""ab""#, "pattern"),
    ];
    for (schema, valid, invalid, keyword) in cases {
        let schema = json!({"type": "object", "properties": {"v": schema}});
        let matcher = compile(&Grammar::JsonSchema(schema)).unwrap();
        assert_eq!(accepts(&matcher, &format!("{{\"v\":{valid}}}")), Ok(true), "{valid}");
        let error = accepts(&matcher, &format!("{{\"v\":{invalid}}}")).unwrap_err().to_string();
        assert!(error.contains(&format!("the answer breaks its schema's `{keyword}` at $.v")), "{error}");
    }
}

#[test]
fn all_the_values_of_a_text_share_one_limit_on_backtracking() {
    let text = "a".repeat(15);
    let item = json!({"type": "string", "pattern": "^(?!(?:a(?=a)|a(?!b))*c)"});
    let list = Grammar::JsonSchema(json!({"type": "array", "items": item}));
    let repeated = Grammar::Composed("start: @part_0+".to_owned(), vec![list]);
    let matcher = compile(&repeated).unwrap();

    assert_eq!(accepts(&matcher, &json!(vec!["a"; 500]).to_string()), Ok(true));
    assert_eq!(accepts(&matcher, &json!([text]).to_string()), Ok(true));
    let many_values: Vec<String> =
        (0..150).map(|index| json!([format!("{text}{index}")]).to_string()).collect();
    for costly in [json!(vec![&text; 150]).to_string(), many_values.concat()] {
        let error = accepts(&matcher, &costly).unwrap_err().to_string();
        assert!(error.contains("exceeds the limit on backtracking"), "{error}");
    }
}
