//! The many ways in which clients of other servers write the same request.

use serde_json::{Value, json};
use weftline::openai::read_chat;
use weftline::protocol::replace_lone_surrogates;

use crate::client::{CHAT, chat};
use crate::rig::{CONTEXT, Rig};

#[test]
fn each_spelling_means_what_the_usual_one_does() {
    let schema = json!({"type": "integer"});
    let tools = ["f", "g"].map(|name| json!({"type": "function", "function": {"name": name}}));
    let allowed =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tools[1]]}});
    let cases = [
        (json!({"n_predict": 5}), json!({"max_tokens": 5})),
        (json!({"n_predict": -1}), json!({})),
        (json!({"max_new_tokens": 5, "max_tokens": 6}), json!({"max_tokens": 6})),
        (json!({"stop_sequences": ["a"]}), json!({"stop": "a"})),
        (json!({"guided_json": schema}), json!({"json_schema": schema})),
        (json!({"guided_json": schema.to_string(), "json_schema": schema}), json!({"json_schema": schema})),
        (json!({"structured_outputs": {"json": schema}}), json!({"json_schema": schema})),
        (json!({"guided_regex": "a", "grammar": ""}), json!({"regex": "a"})),
        (json!({"guided_grammar": "start: /a/"}), json!({"grammar": "start: /a/"})),
        (json!({"structured_outputs": {"choice": ["a"]}}), json!({"guided_choice": ["a"]})),
        (json!({"thinking": {"type": "disabled"}}), json!({"enable_thinking": false})),
        (json!({"think": true}), json!({"enable_thinking": true})),
        (json!({"reasoning": {"effort": "low"}}), json!({"reasoning_effort": "low"})),
        (
            json!({"tools": tools, "tool_choice": allowed}),
            json!({"tools": [tools[1]], "tool_choice": "required"}),
        ),
        (json!({"id_slot": 3, "keep_alive": "5m", "extra": {"a": 1}, "xtc_probability": 0.0}), json!({})),
    ];
    for (spelling, usual) in cases {
        assert_eq!(read_chat(chat(spelling)).unwrap(), read_chat(chat(usual)).unwrap());
    }
}

fn content(rig: &Rig, mut fields: Value) -> Value {
    fields["logit_bias"] = Value::Null;
    let response = rig.ask(CHAT, &chat(fields));
    assert_eq!(response.status, 200, "{}", response.body);
    response.json()["choices"][0]["message"]["content"].take()
}

#[test]
fn a_choice_is_taken_literally() {
    let rig = Rig::new();
    let choices = ["a.\"b\" | é\\", "(c)*\n/d/"];
    for seed in 0..4 {
        let found = content(&rig, json!({"guided_choice": choices, "seed": seed}));
        assert!(choices.contains(&found.as_str().unwrap()), "{found}");
    }
}

#[test]
fn a_grammar_is_lark_or_gbnf() {
    let rig = Rig::new();
    for grammar in ["start: \"ye\" \"s\"", "root ::= \"ye\" [s]"] {
        assert_eq!(content(&rig, json!({"grammar": grammar})), "yes");
    }
}

#[test]
fn a_final_message_is_continued() {
    let rig = Rig::new();
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is a"}]);
    let request = chat(json!({"messages": messages, "continue_final_message": true}));
    let ids = rig.ask("POST /tokenize", &request).json()["tokens"].take();
    let prompt = rig.ask("POST /detokenize", &json!({"tokens": ids})).json()["prompt"].take();
    assert!(prompt.as_str().unwrap().ends_with("It is a"), "{prompt}");
    rig.script(" kite");
    assert_eq!(rig.ask(CHAT, &request).json()["choices"][0]["message"]["content"], " kite");
}

#[test]
fn a_history_of_function_calls_becomes_one_of_tool_calls() {
    let function = json!({"name": "f", "arguments": "{}"});
    let older = json!([
        {"role": "assistant", "content": null, "function_call": function},
        {"role": "function", "name": "f", "content": "Done"},
    ]);
    let newer = json!([
        {"role": "assistant", "tool_calls": [{"id": "call00000", "function": function}]},
        {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": "Done"},
    ]);
    assert_eq!(
        read_chat(json!({"messages": older})).unwrap(),
        read_chat(json!({"messages": newer})).unwrap()
    );
}

#[test]
fn a_request_with_functions_gets_a_function_call() {
    let script = "<function name=\"tide\"><param name=\"hour\">6</param></function>";
    let parameters = json!({"type": "object", "properties": {"hour": {"type": "integer"}}});
    let mut request = chat(json!({"functions": [{"name": "tide", "parameters": parameters}]}));
    let rig = Rig::new();
    rig.script(script);
    let choice = rig.ask(CHAT, &request).json()["choices"][0].take();
    assert_eq!(choice["message"]["function_call"], json!({"name": "tide", "arguments": r#"{"hour":6}"#}));
    assert_eq!(choice["finish_reason"], "function_call");

    request["stream"] = true.into();
    let rig = Rig::new();
    rig.script(script);
    let chunks = rig.ask(CHAT, &request).chunks();
    let joined = |field: &str| -> String {
        chunks
            .iter()
            .filter_map(|chunk| chunk["choices"][0]["delta"]["function_call"][field].as_str())
            .collect()
    };
    assert_eq!(["name", "arguments"].map(joined), ["tide", r#"{"hour":6}"#]);
}

#[test]
fn only_lone_surrogates_are_replaced() {
    let cases = [
        (r#""a\ud83e""#, "a\u{FFFD}"),
        (r#""\uDD89é\ud83e\u0041""#, "\u{FFFD}é\u{FFFD}A"),
        (r#""\ud83e\ud83e\udd89\udd89""#, "\u{FFFD}🦉\u{FFFD}"),
        (r#""\\ud83e\\\ud83e""#, "\\ud83e\\\u{FFFD}"),
    ];
    for (json, expected) in cases {
        let mut json = json.to_owned();
        replace_lone_surrogates(&mut json);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), expected);
    }
    for malformed in [r"\", r"\é", r"\ud83", r"\uéééé"] {
        let mut json = malformed.to_owned();
        replace_lone_surrogates(&mut json);
        assert_eq!(json, malformed);
    }
}

#[test]
fn an_overflow_has_the_words_that_clients_look_for() {
    let rig = Rig::new();
    for length in [CONTEXT as usize + 1, 1 << 20] {
        let refusal = rig.ask(CHAT, &json!({"messages": [{"role": "user", "content": "7".repeat(length)}]}));
        assert_eq!(refusal.failure(), "400 context_length_exceeded");
        assert!(refusal.body.contains("prompt is too long"), "{}", refusal.body);
    }
}

#[test]
fn a_level_of_effort_that_the_template_lacks_becomes_the_nearest() {
    let template = "{{ messages[0].content }} {{ reasoning_effort }}\
        {{ raise_exception('Bad effort') if reasoning_effort not in ['low', 'medium', 'high'] }}";
    let rig = Rig::of(|builder| builder.chat_template(template), |server| server);
    for (effort, prompt) in [("minimal", "Hi low"), ("medium", "Hi medium"), ("max", "Hi high")] {
        let ids = &rig.ask("POST /tokenize", &chat(json!({"reasoning_effort": effort}))).json()["tokens"];
        assert_eq!(ids, &json!(rig.model.tokenizer().encode(prompt)));
    }
}
