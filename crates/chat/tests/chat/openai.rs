//! OpenAI's requests, and what is refused.

use serde_json::{Value, json};
use weftline_chat::Template;
use weftline_chat::openai::{ApiError, Ending, Input, Request, Responder, TextOrIds};
use weftline_sampling::Settings;

use crate::families::{FAMILIES, request};

fn chat(mut fields: Value) -> Result<Request, ApiError> {
    fields["messages"] = json!([{"role": "user", "content": "Hi"}]);
    Request::chat(fields)
}

#[test]
fn defaults_from_routers_change_nothing() {
    let added = json!({
        "model": "any", "user": "u", "ignore_eos": false, "no_stop_trim": false, "skip_special_tokens": true,
        "separate_reasoning": true, "length_penalty": 1.0, "lora_path": null, "response_format": {"type": "text"},
        "add_special_tokens": false, "prompt_cache_options": {}, "functions": [], "typical_p": 1.0, "n": 1.0,
    });
    assert_eq!(chat(added), chat(json!({})));
}

#[test]
fn only_the_named_settings_change() {
    let request = chat(json!({"temperature": 0, "top_k": -1, "seed": 9, "logit_bias": {"7": -100}})).unwrap();
    let mut found = Settings::default();
    let mut expected = Settings::greedy();
    request.sampling.apply(&mut found);
    expected.top_k = 0;
    expected.seed = 9;
    expected.bias = vec![(7, -100.0)];
    assert_eq!(found, expected);
}

#[test]
fn minus_one_means_what_it_does_in_llama_cpp() {
    let seed = |seed: i64| chat(json!({"seed": seed})).unwrap().sampling.seed;
    assert_eq!([-1, 0xFFFF_FFFF, -2, 0].map(seed), [None, None, Some(u64::MAX - 1), Some(0)]);
    assert_eq!(chat(json!({"repeat_last_n": -1})).unwrap().sampling.repeat_last_n, Some(u32::MAX));

    let limit =
        |limit: Value| Request::completion(json!({"prompt": "a", "max_tokens": limit})).unwrap().max_tokens;
    assert_eq!([json!(-1), json!(0), Value::Null].map(limit), [None, Some(0), Some(16)]);
}

#[test]
fn a_refusal_names_its_field() {
    let cases = [
        ("mirostat", json!(2), "unsupported_parameter"),
        ("skip_special_tokens", json!(false), "unsupported_parameter"),
        ("best_of", json!(3), "unsupported_parameter"),
        ("functions", json!([{"name": "f"}]), "unsupported_parameter"),
        ("temperature", json!(2.5), "invalid_value"),
        ("n", json!(0), "invalid_value"),
        ("n", json!(1.5), "invalid_value"),
        ("reasoning_effort", json!("off"), "invalid_value"),
        ("stream_options", json!({"include_usage": "yes"}), "invalid_value"),
        ("max_tokens", json!(-2), "invalid_value"),
        ("stop_token_ids", json!(vec![1; 1025]), "invalid_value"),
        ("json_schema", json!({"enum": vec![1; 250_000]}), "invalid_value"),
        ("top_logprobs", json!(2), "invalid_value"),
        ("stop", json!([1]), "invalid_value"),
        ("tool_choice", json!("any"), "invalid_value"),
        ("logit_bias", json!({"a": 1}), "invalid_value"),
        ("response_format", json!({"type": "json_schema"}), "invalid_value"),
    ];
    for (name, value, code) in cases {
        let error = chat(json!({name: value})).unwrap_err();
        assert_eq!((error.status, error.code, error.param.as_deref()), (400, code, Some(name)));
    }
    assert!(chat(json!({"regex": "a", "response_format": {"type": "json_object"}})).is_err());
    assert_eq!(Request::chat(json!({})).unwrap_err().code, "missing_required_parameter");
}

#[test]
fn a_prompt_has_four_shapes() {
    let text = TextOrIds::Text("a".into());
    let ids = TextOrIds::Ids(vec![1, 2]);
    let cases = [
        (json!("a"), vec![text.clone()]),
        (json!(["a", "a"]), vec![text.clone(), text]),
        (json!([1, 2]), vec![ids.clone()]),
        (json!([[1, 2], [1, 2]]), vec![ids.clone(), ids]),
    ];
    for (prompt, prompts) in cases {
        let request = Request::completion(json!({"prompt": prompt})).unwrap();
        assert_eq!(request.input, Input::Prompts { prompts, echo: false });
    }
}

#[test]
fn no_part_of_a_message_is_lost_unnoticed() {
    let read =
        |message: Value| Request::chat(json!({"messages": [{"role": "user", "content": ""}, message]}));
    let blamed = |message| read(message).unwrap_err().param.unwrap();
    assert_eq!(blamed(json!({"role": "user", "text": "Hi"})), "messages[1]");
    assert_eq!(
        blamed(json!({"role": "assistant", "function_call": {"name": "f"}})),
        "messages[1].function_call"
    );

    let [plain, padded] =
        [json!({"function": {"name": "f"}}), json!({"id": null, "type": null, "function": {"name": "f"}})];
    assert_eq!(
        read(json!({"role": "assistant", "reasoning": "hm", "function_call": null, "tool_calls": [padded]}))
            .unwrap(),
        read(json!({"role": "assistant", "reasoning_content": "hm", "tool_calls": [plain]})).unwrap()
    );
}

#[test]
fn either_switch_for_reasoning_reaches_either_kind_of_template() {
    let prompt = |source: &str, fields: Value| {
        let Input::Chat(request) = chat(fields).unwrap().input else { panic!("not a chat") };
        let turn = Template::new(source).unwrap().turn(&request, None, &crate::tokenizer(&[], false));
        turn.map(|turn| turn.prompt.text().to_owned()).map_err(|error| error.to_string())
    };
    let cases = [
        (json!({"chat_template_kwargs": {"enable_thinking": true}}), "True True"),
        (json!({"chat_template_kwargs": {"thinking": false}, "reasoning_effort": "low"}), "False False"),
        (json!({"reasoning_effort": "none"}), "False False"),
        (json!({"enable_thinking": false}), "False False"),
    ];
    let template = "{{ messages[0].content }} {{ enable_thinking }} {{ thinking }}";
    for (fields, expected) in cases {
        assert_eq!(prompt(template, fields).unwrap(), format!("Hi {expected}"));
    }
    assert!(
        prompt("{{ messages[0].content }}<think>\n", json!({"reasoning_effort": "none"}))
            .unwrap_err()
            .contains("always reasons")
    );
}

#[test]
fn two_streamed_calls_are_numbered_and_end_the_reply_as_calls() {
    let turn = FAMILIES[0].template().turn(&request(), None, &crate::tokenizer(&[], false)).unwrap();
    let mut parser = turn.parser;
    let mut responder = Responder::new(&chat(json!({})).unwrap(), "m");
    let mut chunks = Vec::new();
    for piece in FAMILIES[0].call.repeat(2).split_inclusive(' ') {
        responder.push(0, parser.push(piece), None);
        chunks.extend(responder.chunks(0));
    }
    responder.end(0, Ending::Stop);
    assert_eq!(responder.chunks(0)[0]["choices"][0]["finish_reason"], "tool_calls");

    let calls = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0"));
    let [first, second] = calls.collect::<Vec<_>>()[..] else { panic!("{chunks:?}") };
    assert!(first["index"] == 0 && second["index"] == 1 && first["id"] != second["id"]);
    assert_eq!(second["function"], json!({"name": "edit", "arguments": r#"{"path":"0042","line":7}"#}));
}
