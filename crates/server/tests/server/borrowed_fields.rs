//! What clients and proxies bring from one protocol to another.

use serde_json::{Value, json};

use crate::client::{CHAT, Response, chat};
use crate::rig::Rig;

const RESPONSES: &str = "POST /v1/responses";
const MESSAGES: &str = "POST /v1/messages";
const OLLAMA: &str = "POST /api/chat";

/// Each route, with the JSON pointers to its answer and to the length of its prompt.
const ROUTES: [(&str, &str, &str); 4] = [
    (CHAT, "/choices/0/message/content", "/usage/prompt_tokens"),
    (RESPONSES, "/output/0/content/0/text", "/usage/input_tokens"),
    (MESSAGES, "/content/0/text", "/usage/input_tokens"),
    (OLLAMA, "/message/content", "/prompt_eval_count"),
];

/// Sends a Chat Completions request with `fields` to `route`.
fn ask(rig: &Rig, route: &str, fields: Value) -> Response {
    let mut body = chat(fields);
    body["stream"] = false.into();
    body["max_tokens"] = 12.into();
    if route == RESPONSES {
        body["input"] = body["messages"].take();
    }
    rig.ask(route, &body)
}

fn read(response: &Response, pointer: &str) -> Value {
    response.json().pointer(pointer).expect(&response.body).clone()
}

#[test]
fn constraints_stops_and_seeds_apply_on_every_route() {
    let rig = Rig::new();
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": 7}}});
    let mut seeded = Vec::new();
    for (route, pointer, _) in ROUTES {
        let answer = |fields: Value| read(&ask(&rig, route, fields), pointer);
        assert_eq!(answer(json!({"grammar": "start: \"abc\""})), "abc", "{route}");
        assert_eq!(answer(json!({"regex": "abc", "stop": "c"})), "ab", "{route}");
        assert_eq!(answer(json!({"response_format": format})).as_str().unwrap().trim(), "7", "{route}");
        seeded.push(answer(json!({"regex": "[a-z]{8}", "seed": 5, "temperature": 2})));
    }
    assert!(seeded.iter().all(|answer| *answer == seeded[0]), "{seeded:?}");
    let in_options = ask(&rig, OLLAMA, json!({"options": {"regex": "abc"}}));
    assert_eq!(read(&in_options, "/message/content"), "abc");
}

#[test]
fn reasoning_effort_applies_on_every_route() {
    let rig = Rig::new();
    for (route, ..) in ROUTES {
        for (effort, reasons) in [("high", true), ("none", false)] {
            rig.script("Hm</think>A");
            let response = ask(&rig, route, json!({"reasoning_effort": effort}));
            let marks = ["\"reasoning_content\":\"Hm", "\"type\":\"reasoning\"", "\"thinking\":\"Hm"];
            assert_eq!(marks.iter().any(|mark| response.body.contains(mark)), reasons, "{}", response.body);
        }
    }
}

#[test]
fn ollama_honours_tool_choice() {
    let tools = json!([{"type": "function", "function": {"name": "note"}}]);
    let rig = Rig::new();
    let fields = json!({"tools": tools, "tool_choice": "required", "stream": false, "max_tokens": 500});
    let response = rig.ask(OLLAMA, &chat(fields));
    assert_eq!(read(&response, "/message/tool_calls/0/function/name"), "note");
}

#[test]
fn a_field_that_a_route_cannot_honour_is_refused_by_name() {
    let rig = Rig::new();
    for (route, fields, name) in [
        (CHAT, json!({"system": "Be brief."}), "`system`"),
        (CHAT, json!({"format": "json"}), "`format`"),
        (CHAT, json!({"options": {"temperature": 0}}), "`options.temperature`"),
        (CHAT, json!({"text": {"format": {"type": "json_object"}}}), "`text.format`"),
        (RESPONSES, json!({"logprobs": true}), "`logprobs`"),
        (MESSAGES, json!({"n": 2}), "`n`"),
        (MESSAGES, json!({"instructions": "Be brief."}), "`instructions`"),
        (OLLAMA, json!({"n": 2}), "`n`"),
        (OLLAMA, json!({"format": "json", "regex": "a"}), "`format`"),
    ] {
        let response = ask(&rig, route, fields);
        assert!(response.status == 400 && response.body.contains(name), "{route}: {}", response.body);
    }
    assert_eq!(ask(&rig, CHAT, json!({"options": {"num_ctx": 8192}})).status, 200);
}

#[test]
fn the_billing_header_is_dropped_on_every_route() {
    for (route, _, pointer) in ROUTES {
        let prompt_tokens = |system: &[&str]| {
            let mut messages: Vec<Value> =
                system.iter().map(|text| json!({"role": "system", "content": text})).collect();
            messages.push(json!({"role": "user", "content": "Hi"}));
            read(&ask(&Rig::new(), route, json!({"messages": messages})), pointer)
        };
        let plain = prompt_tokens(&["Be brief."]);
        assert_eq!(prompt_tokens(&["x-anthropic-billing-header: cch=a1;\nBe brief."]), plain, "{route}");
        assert_eq!(prompt_tokens(&["x-anthropic-billing-header: cch=b2;", "Be brief."]), plain, "{route}");
    }
}
