//! How OpenAI's requests are read, and which of them are refused.

use serde_json::{Value, json};
use weftline::openai::{read_chat, read_completion};
use weftline::protocol::{ApiError, CompletionInput, CompletionRequest, TextOrIds};
use weftline::{ChatRequest, Message, Settings, Tool};
use weftline_testkit::{assert_refused, fuzz, mutate};

use crate::rig::Rig;

/// Reads a chat request that has `fields` and one message.
fn chat(mut fields: Value) -> Result<CompletionRequest, ApiError> {
    fields["messages"] = json!([{"role": "user", "content": "Hi"}]);
    read_chat(fields)
}

fn conversation(request: CompletionRequest) -> ChatRequest {
    let CompletionInput::Chat(chat) = request.input else { panic!("not a chat") };
    chat
}

#[test]
fn defaults_from_routers_change_nothing() {
    let added = json!({
        "model": "any", "user": "u", "ignore_eos": false, "no_stop_trim": false, "skip_special_tokens": true,
        "separate_reasoning": true, "length_penalty": 1.0, "lora_path": null, "response_format": {"type": "text"},
        "add_special_tokens": false, "prompt_cache_options": {}, "functions": [], "typical_p": 1.0, "n": 1.0,
        "tools": null,
    });
    assert_eq!(chat(added).unwrap(), chat(json!({})).unwrap());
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
    assert_eq!(chat(json!({"seed": u64::MAX})).unwrap().sampling.seed, Some(u64::MAX));
    assert_eq!(chat(json!({"repeat_last_n": -1})).unwrap().sampling.repeat_last_n, Some(u32::MAX));

    let limit =
        |limit: Value| read_completion(json!({"prompt": "a", "max_tokens": limit})).unwrap().max_tokens;
    assert_eq!([json!(-1), json!(0), Value::Null].map(limit), [None, Some(0), Some(16)]);
}

#[test]
fn a_refusal_names_its_field() {
    let cases = [
        ("mirostat", json!(2), "unsupported_parameter"),
        ("skip_special_tokens", json!(false), "unsupported_parameter"),
        ("best_of", json!(3), "unsupported_parameter"),
        ("audio", json!({"voice": "alloy"}), "unsupported_parameter"),
        ("modalities", json!(["text", "audio"]), "unsupported_parameter"),
        ("dry_multiplier", json!(0.8), "unsupported_parameter"),
        ("functions", json!([{}]), "invalid_value"),
        ("guided_choice", json!([]), "invalid_value"),
        ("guided_json", json!("{"), "invalid_value"),
        ("prompt", json!("a"), "unsupported_parameter"),
        ("temperature", json!(2.5), "invalid_value"),
        ("temperature", json!("hot"), "invalid_value"),
        ("n", json!(0), "invalid_value"),
        ("n", json!(1.5), "invalid_value"),
        ("reasoning_effort", json!("off"), "invalid_value"),
        ("stream_options", json!({"include_usage": "yes"}), "invalid_value"),
        ("max_tokens", json!(-2), "invalid_value"),
        ("stop_token_ids", json!(vec![1; 1025]), "invalid_value"),
        ("json_schema", json!({"enum": vec![1; 250_000]}), "invalid_value"),
        ("top_logprobs", json!(2), "invalid_value"),
        ("stop", json!([1]), "invalid_value"),
        ("tools", json!([{"type": "function"}]), "invalid_value"),
        ("tool_choice", json!("any"), "invalid_value"),
        ("logit_bias", json!({"a": 1}), "invalid_value"),
        ("response_format", json!({"type": "json_schema"}), "invalid_value"),
    ];
    for (name, value, code) in cases {
        let error = chat(json!({name: value})).unwrap_err();
        assert_eq!((error.status, error.code, error.param.as_deref()), (400, code, Some(name)));
    }
    assert!(chat(json!({"regex": "a", "response_format": {"type": "json_object"}})).is_err());
    assert_eq!(read_chat(json!({})).unwrap_err().code, "missing_required_parameter");
    assert_refused("`stop_token_ids[1]`", || chat(json!({"stop_token_ids": [1, "a"]})));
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
        let request = read_completion(json!({"prompt": prompt})).unwrap();
        assert_eq!(request.input, CompletionInput::Prompts { prompts, echo: false });
    }
}

#[test]
fn no_part_of_a_message_is_lost_unnoticed() {
    let read = |message: Value| read_chat(json!({"messages": [{"role": "user", "content": ""}, message]}));
    let blamed = |message| read(message).unwrap_err().param.unwrap();
    assert_eq!(blamed(json!({"role": "user", "text": "Hi"})), "messages[1]");
    assert_eq!(blamed(json!({"role": "assistant", "audio": {"id": "a"}})), "messages[1].audio");

    let plain = json!({"function": {"name": "f"}});
    let padded = json!({"id": null, "type": null, "function": {"name": "f"}});
    assert_eq!(
        read(json!({"role": "assistant", "reasoning": "hm", "function_call": null, "tool_calls": [padded]}))
            .unwrap(),
        read(json!({"role": "assistant", "reasoning_content": "hm", "tool_calls": [plain]})).unwrap()
    );
    for (content, text) in [(Value::Null, "No"), (json!("Well"), "Well\nNo")] {
        let request = read(json!({"role": "assistant", "content": content, "refusal": "No"})).unwrap();
        assert_eq!(conversation(request).messages[1], Message::assistant(text));
    }
}

#[test]
fn either_switch_for_reasoning_reaches_either_kind_of_template() {
    let rig = Rig::new();
    let prompt = |source: &str, fields: Value| {
        let request = conversation(chat(fields).unwrap());
        let turn = weftline::Template::new(source).unwrap().turn(&request, None, rig.model.tokenizer());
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
    let closed = prompt("{{ messages[0].content }}<think>\n", json!({"reasoning_effort": "none"}));
    assert_eq!(closed.unwrap(), "Hi<think>\n</think>\n\n");
}

#[test]
fn an_embeddings_request_is_bounded_and_a_refusal_names_its_field() {
    let rig = Rig::new();
    let cases = [
        (json!({"input": vec!["a"; 2049]}), "input", "2048 texts, not 2049"),
        (json!({}), "input", "missing"),
        (json!({"input": "a", "pooling": "median"}), "pooling", "`weighted_mean`"),
        (json!({"input": "a", "encoding_format": "hex"}), "encoding_format", "`base64`"),
    ];
    for (request, param, cause) in cases {
        let refusal = rig.ask("POST /v1/embeddings", &request);
        assert_eq!(refusal.failure(), "400 invalid_value");
        assert!(
            refusal.json()["error"]["param"] == param && refusal.body.contains(cause),
            "{}",
            refusal.body
        );
    }
}

/// The words that mutations put into requests.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "n", "seed", "top_k", "top_p", "temperature", "max_tokens", "stop", "logprobs", "echo", "regex", "grammar",
    "system", "user", "assistant", "tool", "auto", "none", "strict", "type", "string", "null", "refusal", "mean",
];

#[test]
fn any_value_of_a_chat_or_completion_request_may_change() {
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{}"}});
    let chat_seed = json!({
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
            {"role": "assistant", "content": null, "reasoning": "hm", "refusal": "No", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Done"},
        ],
        "tools": [Tool::function("f", "", json!({}))], "tool_choice": "required", "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["up", 1]}}},
    });
    let completion_seed = json!({
        "prompt": ["a", [1, 2]], "n": 2, "max_tokens": 9, "stop": ["x"], "stop_token_ids": [1], "logprobs": 2,
        "temperature": 0.5, "top_k": 40, "top_p": 0.5, "min_p": 0.1, "seed": 1, "logit_bias": {"7": -1.5},
        "repeat_penalty": 1.1, "presence_penalty": 0.5, "stream_options": {"include_usage": true}, "best_of": 1,
    });
    fuzz(10_000, |random| {
        let is_chat = random.bool();
        let mut body = if is_chat { chat_seed.clone() } else { completion_seed.clone() };
        for _ in 0..random.u8(1..3) {
            mutate::json(random, &mut body, WORDS);
        }
        let outcome = if is_chat { read_chat(body) } else { read_completion(body) };
        match &outcome {
            Ok(request) => assert!((1..=128).contains(&request.choices())),
            Err(error) => assert_eq!(error.status, 400),
        }
        outcome.is_ok()
    });
}

#[test]
fn any_value_of_an_embeddings_request_may_change() {
    let rig = Rig::new();
    let api = weftline::openai::OpenAi::new(rig.model.clone(), "tiny");
    let seed = json!({"input": ["a b", [1, 2]], "pooling": "mean", "dimensions": 8, "normalize": true});
    fuzz(500, |random| {
        let mut body = seed.clone();
        for _ in 0..random.u8(1..3) {
            mutate::json(random, &mut body, WORDS);
        }
        let outcome = futures_lite::future::block_on(api.embed(body));
        match &outcome {
            // JSON has null in place of a number that is not finite.
            Ok(response) => assert!(!response["data"].to_string().contains("null"), "{response}"),
            Err(error) => assert!(error.status == 400 && error.param.is_some(), "{error:?}"),
        }
        outcome.is_ok()
    });
}
