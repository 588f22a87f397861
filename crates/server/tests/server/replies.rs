//! What replies hold, streamed and whole.

use std::collections::HashSet;

use serde_json::{Value, json};
use weftline::{CacheType, Finish, Grammar, Speculate, Tool, ToolChoice};

use crate::client::{CHAT, chat};
use crate::rig::{Rig, wait_until};

fn joined(chunks: &[Value], index: usize, pointer: &str) -> String {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
    choices.filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

fn tool() -> Tool {
    let properties = json!({"port": {"type": "string"}, "hour": {"type": "integer"}});
    Tool::function("tide", "", json!({"type": "object", "properties": properties}))
}

#[test]
fn a_streamed_call_that_turns_out_malformed_stays_incomplete() {
    let rig = Rig::new();
    let script = "<function name=\"tide\"><param name=\"port\">Dover</param>and</function>";
    let mut request = chat(json!({"tools": [tool()]}));

    rig.script(script);
    let choice = &rig.ask(CHAT, &request).json()["choices"][0];
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], [script, "stop"]);

    rig.script(script);
    request["stream"] = true.into();
    let chunks = rig.ask(CHAT, &request).chunks();
    let fields = ["/delta/tool_calls/0/function/arguments", "/delta/content", "/finish_reason"];
    assert_eq!(fields.map(|pointer| joined(&chunks, 0, pointer)), [r#"{"port":"Dover"#, script, "length"]);
}

#[test]
fn reasoning_text_and_two_tool_calls_are_separated() {
    let rig = Rig::new();
    let script = "hmm 🦉</think>\n\nOne<|noise|> moment\n<function name=\"tide\"><param name=\"port\">0042</param></function>\n\
                  <function name=\"tide\"><param name=\"hour\">6</param></function>";
    let mut request = chat(json!({"tools": [tool()], "chat_template_kwargs": {"enable_thinking": true}}));
    let functions = [
        json!({"name": "tide", "arguments": r#"{"port":"0042"}"#}),
        json!({"name": "tide", "arguments": r#"{"hour":6}"#}),
    ];

    rig.script(script);
    let choice = &rig.ask(CHAT, &request).json()["choices"][0];
    let message = &choice["message"];
    assert_eq!(
        [&message["reasoning_content"], &message["content"], &choice["finish_reason"]],
        ["hmm 🦉", "One moment", "tool_calls"]
    );
    assert_eq!([0, 1].map(|index| message["tool_calls"][index]["function"].clone()), functions);

    rig.script(script);
    request["stream"] = true.into();
    let chunks = rig.ask(CHAT, &request).chunks();
    let fields = ["/delta/role", "/delta/reasoning_content", "/delta/content", "/finish_reason"];
    assert_eq!(
        fields.map(|pointer| joined(&chunks, 0, pointer)),
        ["assistant", "hmm 🦉", "One moment", "tool_calls"]
    );
    let deltas = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["tool_calls"].as_array());
    let pieces: Vec<&Value> = deltas.flatten().collect();
    let of_call = |index: usize, pointer: &str| -> String {
        let own = pieces.iter().filter(|piece| piece["index"] == index);
        own.filter_map(|piece| piece.pointer(pointer)?.as_str()).collect()
    };
    let function = |index| json!({"name": of_call(index, "/function/name"), "arguments": of_call(index, "/function/arguments")});
    assert_eq!([0, 1].map(function), functions);
    assert_ne!(of_call(0, "/id"), of_call(1, "/id"));
    assert!(pieces.len() > functions.len(), "the arguments came whole");
}

#[test]
fn a_stop_string_ends_the_text() {
    let rig = Rig::new();
    rig.script("a##ENDb");
    let choice = &rig.ask(CHAT, &chat(json!({"stop": "##END"}))).json()["choices"][0];
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["a", "stop"]);
}

#[test]
fn stop_strings_have_no_effect_inside_reasoning() {
    let script = "End with DONE.\n\nYes</think>\n\nFour. DONE and more";
    // Each reply has a server of its own, since a step that runs past a stop would eat into the next script.
    let ask = |stop: &str, stream: bool| {
        let rig = Rig::new();
        rig.script(script);
        rig.ask(CHAT, &chat(json!({"enable_thinking": true, "stop": stop, "stream": stream})))
    };
    for (stop, answer) in
        [("DONE", "Four. "), ("\n\n", "Four. DONE and more"), ("more!", "Four. DONE and more")]
    {
        let choice = &ask(stop, false).json()["choices"][0];
        assert_eq!(choice["message"]["reasoning_content"], "End with DONE.\n\nYes");
        assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], [answer, "stop"]);
        assert_eq!(joined(&ask(stop, true).chunks(), 0, "/delta/content"), answer);
    }
    assert_eq!(ask("</think>", false).json()["choices"][0]["message"]["content"], "");

    let rig = Rig::new();
    rig.script(script);
    let request =
        rig.model.chat("Hi").thinking(true).stop("DONE").sampling(|settings| settings.banned = vec![1]);
    let reply = request.run().unwrap();
    assert_eq!(reply.text, "End with DONE.\n\nYes</think>\n\nFour. ");
    assert_eq!(reply.finish, Finish::Stop("DONE".into()));
    assert!(rig.model.tokenizer().decode(&reply.ids).ends_with("Four. DONE"));
    assert_eq!(reply.usage.generated_tokens as usize, reply.ids.len());
}

#[test]
fn a_seed_of_minus_one_is_fresh_for_each_request_and_each_choice() {
    let rig = Rig::new();
    let mut replies = HashSet::new();
    for seed in [-1, -1, 0xFFFF_FFFF_i64, 0xFFFF_FFFF] {
        let request = chat(json!({"seed": seed, "n": 2, "temperature": 2, "top_p": 1, "max_tokens": 24}));
        let choices = &rig.ask(CHAT, &request).json()["choices"];
        replies.extend([0, 1].map(|index| choices[index]["message"]["content"].to_string()));
    }
    assert_eq!(replies.len(), 8);
}

#[test]
fn text_held_back_for_a_stop_string_is_streamed_once() {
    let rig = Rig::new();
    rig.script("one pear");
    let chunks = rig.ask(CHAT, &chat(json!({"stop": "pear tree", "stream": true}))).chunks();
    assert_eq!(joined(&chunks, 0, "/delta/content"), "one pear");
}

#[test]
fn seeded_choices_differ_and_stream_as_they_come_whole() {
    let rig = Rig::new();
    let mut request = chat(json!({"n": 3, "seed": 5, "temperature": 2, "max_tokens": 12}));
    request["messages"][0]["content"] = "0123456789".repeat(10).into();
    let whole = rig.ask(CHAT, &request).json();
    request["stream"] = true.into();
    request["stream_options"] = json!({"include_usage": true});
    let chunks = rig.ask(CHAT, &request).chunks();
    let texts = [0, 1, 2].map(|index| joined(&chunks, index, "/delta/content"));
    assert!(texts[0] != texts[1] && texts[1] != texts[2]);
    for (index, text) in texts.iter().enumerate() {
        assert_eq!(whole["choices"][index]["message"]["content"], *text);
        assert_eq!(joined(&chunks, index, "/finish_reason"), "length");
    }
    let usage = &chunks.last().unwrap()["usage"];
    let count = &rig.ask("POST /tokenize", &request).json()["count"];
    assert!(usage["completion_tokens"] == 36 && usage["prompt_tokens"] == *count, "{usage}");
    assert_eq!(whole["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() >= 96, "{usage}");
}

#[test]
fn completions_match_the_library_and_its_log_probabilities() {
    let rig = Rig::new();
    let ids =
        rig.ask("POST /tokenize", &json!({"prompt": "Once", "add_special_tokens": true})).json()["tokens"]
            .clone();
    let request = json!({"prompt": ["Once", ids], "temperature": 0, "max_tokens": 6, "logprobs": 2});
    let choices = &rig.ask("POST /v1/completions", &request).json()["choices"];
    let expected = rig.model.complete("Once").temperature(0.0).max_tokens(6).run().unwrap().text;
    assert_eq!([&choices[0]["text"], &choices[1]["text"]], [&*expected; 2]);

    let ids: Vec<u32> = serde_json::from_value(ids).unwrap();
    let first =
        rig.model.generate(ids).temperature(0.0).max_tokens(1).log_probs(0).stream().unwrap().find_map(
            |event| match event {
                Ok(weftline::Event::Token(token)) => token.log_probs,
                _ => None,
            },
        );
    assert_eq!(choices[0]["logprobs"]["token_logprobs"][0], first.unwrap().chosen);

    let echoed = rig.ask(
        "POST /v1/completions",
        &json!({"prompt": "Once", "temperature": 0, "max_tokens": 6, "echo": true}),
    );
    assert_eq!(echoed.json()["choices"][0]["text"], format!("Once{expected}"));
}

#[test]
fn a_schema_holds_the_answer_with_thinking_on_and_off() {
    let rig = Rig::new();
    let close = rig.model.tokenizer().special_token_id("</think>").unwrap();
    for thinks in [true, false] {
        let request =
            rig.model.chat("Which way?").thinking(thinks).json_schema(json!({"enum": ["up", "down"]}));
        // Random weights would reason for ever.
        let start =
            rig.model.chat("Which way?").thinking(thinks).max_tokens(0).stream().unwrap().prompt_ids().len();
        let hook = move |ids: &[u32], logits: &mut [f32]| {
            logits[close as usize] += 100.0 * (ids.len() as f32 - start as f32 - 8.0)
        };
        let message = request.logits_hook(hook).stream().unwrap().parts().wait().unwrap();
        assert!(["\"up\"", "\"down\""].contains(&message.text().trim()), "{message:?}");
        assert_eq!(message.reasoning_content.is_some(), thinks);
    }
    let digits = rig.model.complete("a").grammar(Grammar::Regex(r"\d{4}".into())).run().unwrap().text;
    assert!(digits.len() == 4 && digits.parse::<u32>().is_ok(), "{digits}");
}

#[test]
fn a_named_call_is_made_although_its_delimiters_are_special_tokens() {
    let rig = Rig::new();
    let schema = json!({"properties": {"on": {"type": "boolean"}}, "required": ["on"]});
    let request = rig.model.chat("Light?").tool(tool()).tool(Tool::function("lamp", "", schema));
    let message =
        request.tool_choice(ToolChoice::Named("lamp".into())).stream().unwrap().parts().wait().unwrap();
    let [call] = &message.tool_calls[..] else { panic!("{message:?}") };
    assert!(
        call.function.name == "lamp"
            && [r#"{"on":true}"#, r#"{"on":false}"#].contains(&&*call.function.arguments)
    );
}

#[test]
fn an_endless_model_takes_a_prompt_beyond_its_context() {
    let rig =
        Rig::of(|builder| builder.context(32).endless(true).cache_type(CacheType::Q8_0), |server| server);
    let request = chat(json!({"messages": [{"role": "user", "content": "7".repeat(50)}], "max_tokens": 40}));
    let usage = &rig.ask(CHAT, &request).json()["usage"];
    assert!(usage["prompt_tokens"].as_u64() > Some(50) && usage["completion_tokens"] == 40, "{usage}");
}

#[test]
fn metrics_count_drafts() {
    let rig = Rig::of(|builder| builder.draft_lookup().speculate(Speculate::On), |server| server);
    let request = json!({"prompt": "hhhhhhhh", "max_tokens": 40, "logit_bias": {"73": 100}});
    assert_eq!(rig.ask("POST /v1/completions", &request).json()["choices"][0]["text"], "h".repeat(40));
    wait_until(|| rig.metric("vllm:generation_tokens_total") == 40.0);
    let [rounds, drafted, accepted] = ["drafts", "draft_tokens", "accepted_tokens"]
        .map(|name| rig.metric(&format!("vllm:spec_decode_num_{name}_total")));
    assert!(0.0 < rounds && rounds < accepted && accepted <= drafted, "{rounds} {drafted} {accepted}");
    assert_eq!(rig.metric("weftline_speculation_fallbacks_total"), 0.0);
}

#[test]
fn metrics_have_the_latencies_of_each_reply() {
    let rig = Rig::new();
    rig.ask(CHAT, &chat(json!({"n": 2, "max_tokens": 3})));
    rig.ask(CHAT, &chat(json!({"stream": true, "max_tokens": 1})));
    assert_eq!(rig.metric("vllm:time_to_first_token_seconds_count{model_name=\"tiny\"}"), 3.0);
    assert_eq!(rig.metric("vllm:request_time_per_output_token_seconds_count"), 2.0);
}
