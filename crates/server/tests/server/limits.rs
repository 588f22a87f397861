//! Requests that are too large, too slow to prepare or never read must not harm the others.

use std::time::Duration;

use serde_json::{Value, json};
use weftline::openai::OpenAi;
use weftline_testkit::assert_refused;

use crate::client::{CHAT, Response, chat};
use crate::rig::{Rig, wait_until};

/// A JSON list of `count` times `item`.
fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

fn object_schema(properties: usize) -> Value {
    let names: Vec<String> = (0..properties).map(|index| format!("p{index}")).collect();
    let properties: Value = names.iter().map(|name| (name.clone(), json!({"type": "string"}))).collect();
    json!({"type": "object", "properties": properties, "required": names})
}

#[test]
fn large_requests_for_128_replies_are_refused_within_a_gigabyte() {
    let rig = Rig::with(128, |server| server);
    let api = OpenAi::new(rig.model.clone(), "tiny");
    let ids = list("5", 4_000_000);
    let text = json!("7".repeat(8_000_000));
    let biases: Value = (0..600_000).map(|token| (token.to_string(), 1)).collect();
    let completions = [
        ("4000000 tokens", format!(r#""prompt": {ids}"#)),
        // The text is not tokenized to its end, so its length is not known.
        ("at least 4097 tokens", format!(r#""prompt": {text}"#)),
        ("128 prompts", format!(r#""prompt": {}"#, list(r#""a""#, 2_000_000))),
        ("`stop_token_ids`", format!(r#""prompt": "a", "stop_token_ids": {ids}"#)),
        ("`logit_bias`", format!(r#""prompt": "a", "logit_bias": {biases}"#)),
        ("`json_schema`", format!(r#""prompt": "a", "json_schema": {{"enum": {ids}}}"#)),
        ("5000 properties", format!(r#""prompt": "a", "json_schema": {}"#, object_schema(20_000))),
        ("1048576 bytes", format!(r#""prompt": "a", "regex": {text}"#)),
    ];
    let parse = |fields: &str| serde_json::from_str(&format!(r#"{{"n": 128, {fields}}}"#)).unwrap();
    for (cause, fields) in completions {
        assert_refused(cause, || api.complete(parse(&fields)));
    }
    let messages = |content: &Value| format!(r#""messages": [{{"role": "user", "content": {content}}}]"#);
    assert_refused("at least 4097 tokens", || api.chat(parse(&messages(&text))));
    let variables = format!(r#"{}, "chat_template_kwargs": {{"a": {ids}}}"#, messages(&json!("Hi")));
    assert_refused("`chat_template_kwargs`", || api.chat(parse(&variables)));
    assert_eq!(rig.model.stats().prompt_tokens, 0);
}

#[test]
fn an_endless_model_limits_the_prompt_tokens_of_all_replies_together() {
    let rig = Rig::of(|builder| builder.context(32).endless(true), |server| server);
    let api = OpenAi::new(rig.model.clone(), "tiny");
    assert_refused("at most 16777216", || api.complete(json!({"prompt": vec![5; 2_000_000], "n": 128})));
}

#[test]
fn every_route_refuses_a_text_far_past_the_context_and_a_body_of_tiny_lists() {
    let rig = Rig::new();
    let text = "7".repeat(4_000_000);
    let questions = json!({"q": {"type": "noul", "instructions": "Hot?"}});
    let requests = [
        (CHAT, json!({"messages": [{"role": "user", "content": text}]})),
        ("POST /v1/completions", json!({"prompt": text})),
        ("POST /v1/embeddings", json!({"input": text})),
        ("POST /v1/systemone", json!({"state": text, "questions": questions})),
    ];
    for (route, request) in requests {
        assert_eq!(rig.ask(route, &request).failure(), "400 context_length_exceeded", "{route}");
        let refusal = Response::read(rig.send(route, &[], list("[0]", 2_000_000)));
        assert!(refusal.body.contains("250000 lists and objects"), "{}", refusal.body);
    }
    // Brackets in strings are text, and counting tokens is how a client learns that a chat is too long.
    let brackets = json!({"messages": [{"role": "user", "content": "\"[".repeat(5000)}]});
    assert!(rig.ask("POST /tokenize", &brackets).json()["count"].as_u64() > Some(10_000));
}

#[test]
fn large_schemas_hold_up_no_other_request_and_are_given_up_with_their_clients() {
    const CLIENTS: usize = 48;
    let rig = Rig::new();
    let large = chat(json!({"json_schema": object_schema(5000), "max_tokens": 0})).to_string();
    let clients: Vec<_> = (0..CLIENTS).map(|_| rig.send(CHAT, &[], &large)).collect();
    wait_until(|| rig.metric("weftline_grammars_waiting") >= 16.0);

    assert_eq!(rig.ask(CHAT, &chat(json!({"max_tokens": 1}))).status, 200);
    assert_eq!(rig.ask(CHAT, &chat(json!({"max_tokens": 1, "json_schema": object_schema(2)}))).status, 200);
    assert!(rig.metric("weftline_grammars_waiting") > 0.0, "the small requests waited for the large");

    drop(clients);
    wait_until(|| rig.metric("weftline_grammars_waiting") == 0.0);
    assert!(rig.metric("weftline_grammars_compiled_total") < CLIENTS as f64);
}

#[test]
fn a_short_but_costly_schema_is_compiled_among_the_large_ones_and_only_for_a_client_that_stays() {
    let rig = Rig::new();
    let with_schema = |schema: Value| chat(json!({"json_schema": schema, "max_tokens": 1}));
    let cheap = with_schema(json!({"type": "boolean"}));
    let costly = with_schema(json!({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}));
    assert_eq!(rig.ask(CHAT, &cheap).status, 200);
    assert_eq!(rig.metric("weftline_grammars_costly_total"), 0.0);
    assert_eq!(rig.ask(CHAT, &costly).status, 200);
    assert_eq!(rig.metric("weftline_grammars_costly_total"), 1.0);

    // Large schemas fill their queue, so that costly ones have to wait behind them.
    let large = with_schema(object_schema(5000)).to_string();
    let large_clients: Vec<_> = (0..48).map(|_| rig.send(CHAT, &[], &large)).collect();
    wait_until(|| rig.metric("weftline_grammars_waiting") >= 16.0);
    let costly_clients: Vec<_> = (0..8).map(|_| rig.send(CHAT, &[], costly.to_string())).collect();
    assert_eq!(rig.ask(CHAT, &cheap).status, 200);

    drop(costly_clients);
    drop(large_clients);
    wait_until(|| rig.metric("weftline_grammars_waiting") == 0.0);
    assert_eq!(rig.metric("weftline_grammars_costly_total"), 1.0);
}

#[test]
fn a_client_that_never_reads_loses_its_replies() {
    let rig = Rig::with(8, |server| server.write_timeout(Duration::from_millis(100)));
    let request =
        chat(json!({"stream": true, "n": 8, "logprobs": true, "top_logprobs": 20, "max_tokens": 4000}));
    let _unread = rig.send(CHAT, &[], request.to_string());
    wait_until(|| rig.model.stats().generated_tokens > 0);
    wait_until(|| rig.model.stats().running + rig.model.stats().waiting == 0);
    assert!(rig.model.stats().generated_tokens < 8 * 4000);
    assert_eq!(rig.ask(CHAT, &chat(json!({"n": 8, "max_tokens": 1}))).status, 200);
}
