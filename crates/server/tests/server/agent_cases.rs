//! Chat requests of the kinds that agents send and that break other servers, from `../data/agent_cases.json`.
//!
//! A case names the published `template` to serve it under, or null for any. It may give the text that the
//! `model_writes`. The cases are model-written, from public bug reports.

use serde_json::{Value, json};
use weftline_testkit::outside_data;

use crate::client::{CHAT, Response};
use crate::rig::Rig;

/// One case has this escape, which no Rust string can hold. It is swapped for a placeholder until it is sent.
const LONE_SURROGATE: &str = r"\ud83e";
const PLACEHOLDER: &str = "LONE_SURROGATE";

fn cases() -> Vec<Value> {
    let text = include_str!("../data/agent_cases.json");
    serde_json::from_str(&text.replace(LONE_SURROGATE, PLACEHOLDER)).unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Delivery {
    Tokens,
    SingleBytes,
}

/// Makes `text` the next reply.
fn script(rig: &Rig, text: &str, delivery: Delivery) {
    let tokenizer = rig.model.tokenizer();
    let token_of_byte = |byte: u8| {
        (0..tokenizer.vocab_size() as u32).find(|&id| tokenizer.token_bytes(id) == [byte]).unwrap()
    };
    let ids = match delivery {
        Delivery::Tokens => tokenizer.encode(text),
        Delivery::SingleBytes => text.bytes().map(token_of_byte).collect(),
    };
    // A snapshot waits for the steps that the last reply left in flight, which would use up the script.
    rig.model.snapshot(ids.clone()).unwrap();
    rig.script_ids(ids);
}

/// Sends the request of `case`, and makes the model write the case's text.
fn send(rig: &Rig, case: &Value, delivery: Delivery, stream: bool) -> Response {
    let mut request = case["request"].clone();
    request["stream"] = stream.into();
    request["logit_bias"] = json!({"1": -100});
    // The model may not sample EOS, so a reply needs a script or a limit.
    match case["model_writes"].as_str() {
        Some(text) => script(rig, text, delivery),
        None if request["max_tokens"] == -1 => script(rig, "Fine.", delivery),
        None => {
            request["max_tokens"] = 24.into();
            request["seed"] = 1.into();
        }
    }
    Response::read(rig.send(CHAT, &[], request.to_string().replace(PLACEHOLDER, LONE_SURROGATE)))
}

/// The content of a reply, and the text of each call's arguments.
fn content_and_arguments(response: &Response, stream: bool) -> (String, Vec<String>) {
    let messages: Vec<Value> = if stream {
        response.chunks().iter().map(|chunk| chunk["choices"][0]["delta"].clone()).collect()
    } else {
        vec![response.json()["choices"][0]["message"].clone()]
    };
    let mut content = String::new();
    let mut arguments: Vec<String> = Vec::new();
    for message in messages {
        assert!(message.is_object(), "{}", response.body);
        content += message["content"].as_str().unwrap_or_default();
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            if call["id"].is_string() {
                arguments.push(String::new());
            }
            *arguments.last_mut().unwrap() += call["function"]["arguments"].as_str().unwrap();
        }
    }
    (content, arguments)
}

/// The fields of a case's `expected`, as `response` gives them.
fn outcome(expected: &Value, response: &Response, stream: bool) -> Value {
    let mut found = json!({"status": response.status});
    if response.status != 200 {
        found["error"] = response.body.as_str().into();
        return found;
    }
    let (content, arguments) = content_and_arguments(response, stream);
    if expected["content"].is_string() {
        found["content"] = content.into();
    }
    if expected["calls"].is_array() {
        let parse = |text: &String| serde_json::from_str::<Value>(text).unwrap_or(text.as_str().into());
        found["calls"] = arguments.iter().map(parse).collect();
    }
    found
}

/// Runs `case` whole and streamed with each delivery, and describes each result that is wrong.
fn faults(rig: &Rig, case: &Value) -> Vec<String> {
    let mut faults = Vec::new();
    for delivery in [Delivery::Tokens, Delivery::SingleBytes] {
        for stream in [false, true] {
            let found = outcome(&case["expected"], &send(rig, case, delivery, stream), stream);
            if found != case["expected"] {
                faults.push(format!("{} ({delivery:?}, stream: {stream}) gave {found}", case["name"]));
            }
        }
    }
    faults
}

#[test]
fn the_cases_for_any_template_give_their_results() {
    let rig = Rig::new();
    let mut cases = cases();
    cases.retain(|case| case["template"].is_null());
    assert!(!cases.is_empty());
    let faults: Vec<String> = cases.iter().flat_map(|case| faults(&rig, case)).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

weftline_testkit::needs_test_data! {
    #[test]
    fn the_cases_for_published_templates_give_their_results() {
        let mut cases = cases();
        cases.retain(|case| case["template"].is_string());
        assert!(!cases.is_empty());
        let mut found = Vec::new();
        for case in &cases {
            let file = format!("{}.jinja", case["template"].as_str().unwrap());
            let paths = ["agents/templates", "templates"].map(|folder| outside_data(folder).join(&file));
            let path = paths.iter().find(|path| path.exists()).expect(&file);
            let template = std::fs::read_to_string(path).unwrap();
            let rig = Rig::of(|builder| builder.chat_template(&template), |server| server);
            found.extend(faults(&rig, case));
        }
        assert!(found.is_empty(), "{}", found.join("\n"));
    }
}

/// A server whose model writes calls in Mistral's format, where a call ends with its JSON.
fn mistral_rig() -> Rig {
    let template = "{# tools [ARGS] #}{% for message in messages %}{{ message.content }}{% endfor %}";
    Rig::of(|builder| builder.chat_template(template), |server| server)
}

#[test]
fn a_call_that_breaks_its_strict_schema_is_never_complete() {
    let rig = mistral_rig();
    let set = json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true});
    let schema = json!({"type": "object", "properties": {"t": set}, "required": ["t"]});
    let tools = json!([{"type": "function", "name": "tag", "parameters": schema, "strict": true}]);
    for (second, is_valid) in [("b", true), ("a", false)] {
        let call = format!(r#"[TOOL_CALLS]tag[ARGS]{{"t":["a","{second}"]}}"#);
        for limit in [call.len(), call.len() + 10] {
            let mut request =
                json!({"input": "Hi", "tools": tools, "tool_choice": "required", "temperature": 0});
            request["max_output_tokens"] = limit.into();
            request["stream"] = true.into();
            script(&rig, &call, Delivery::SingleBytes);
            let body = rig.ask("POST /v1/responses", &request).body;
            assert_eq!(body.contains(r#""status":"completed""#), is_valid, "{body}");
            assert_eq!(body.contains("breaks its schema's `uniqueItems`"), !is_valid, "{body}");

            request["stream"] = false.into();
            script(&rig, &call, Delivery::SingleBytes);
            assert_eq!(rig.ask("POST /v1/responses", &request).status, if is_valid { 200 } else { 400 });
        }
    }
}

const MALFORMED_CALLS: [&str; 2] =
    [r#"[TOOL_CALLS]weather[ARGS]{"city":"Riga" oops}"#, r#"[TOOL_CALLS]weather[ARGS]{"city":"Riga""#];

#[test]
fn a_malformed_call_ends_an_anthropic_stream_with_an_error() {
    let rig = mistral_rig();
    let tools = json!([{"name": "weather", "input_schema": {"type": "object"}}]);
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let request =
        json!({"messages": messages, "tools": tools, "max_tokens": 99, "temperature": 0, "stream": true});
    for call in MALFORMED_CALLS {
        script(&rig, call, Delivery::SingleBytes);
        let body = rig.ask("POST /v1/messages", &request).body;
        let last_event = body.trim_end().rsplit("\n\n").next().unwrap();
        assert!(
            last_event.starts_with("event: error") && last_event.contains("malformed tool call"),
            "{body}"
        );
        assert!(!body.contains("content_block_stop"), "{body}");
    }
}

#[test]
fn a_malformed_call_is_text_for_ollama_whether_streamed_or_not() {
    let rig = mistral_rig();
    let tools = json!([{"function": {"name": "weather", "parameters": {"type": "object"}}}]);
    let mut request = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools});
    request["options"] = json!({"temperature": 0});
    for call in MALFORMED_CALLS {
        for stream in [false, true] {
            request["stream"] = stream.into();
            script(&rig, call, Delivery::SingleBytes);
            let body = rig.ask("POST /api/chat", &request).body;
            let lines: Vec<Value> = body.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
            let text: String = lines.iter().filter_map(|line| line["message"]["content"].as_str()).collect();
            assert_eq!(text, call);
            assert_eq!(lines.last().unwrap()["done_reason"], "stop");
        }
    }
}
