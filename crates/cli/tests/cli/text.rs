//! `weftline tokenize` and `weftline prompt`.

use serde_json::json;

use crate::support::{Sandbox, TEMPLATE, as_saved, tiny};

const REQUEST: &str = "{\"model\": \"any\",\n\"messages\": [{\"role\": \"user\", \"content\": \"Café\"}]}\n";

#[test]
fn tokenize_takes_every_byte_and_control_tokens_only_on_request() {
    let sandbox = Sandbox::new();
    let ids = |flags: &[&str], text: &str| sandbox.call("tokenize llama.gguf", flags, text).json();
    assert_eq!(ids(&[], ""), json!([]));
    assert_eq!(ids(&["--special"], "hi<|endoftext|>"), json!([73, 74, 1]));
    assert!(!ids(&[], "hi<|endoftext|>").as_array().unwrap().contains(&json!(1)));
    assert_eq!(ids(&[], "\u{FEFF}hi\r\n").as_array().unwrap().len(), 3 + 2 + 2);
    assert_eq!(sandbox.call("tokenize", &[&tiny("llama/hf")], "hi").text(), "[73,74]\n");
    sandbox.call("tokenize llama.gguf", &[], b"caf\xE9").assert_fails(1, "not valid UTF-8");
}

#[test]
fn prompt_prints_the_exact_text_however_the_request_and_template_were_saved() {
    let sandbox = Sandbox::new();
    for (request, template) in as_saved(REQUEST).into_iter().zip(as_saved(TEMPLATE)) {
        sandbox.write("saved.jinja", template);
        let outcome = sandbox.call("prompt llama.gguf --chat-template-file saved.jinja", &[], request);
        assert_eq!((outcome.text(), &*outcome.stderr), ("user: Café\n>", ""));
    }
}

#[test]
fn prompt_gives_the_template_its_date_and_tokens_and_passes_on_its_refusal() {
    let sandbox = Sandbox::new();
    let render = |template: &str, date: &str, request: &str| {
        sandbox.write("t.jinja", template);
        sandbox.call("prompt llama.gguf --chat-template-file t.jinja --date", &[date], request)
    };
    assert_eq!(
        render("{{ bos_token }}{{ strftime_now('%d %b %Y') }}", "2030-03-04", REQUEST).text(),
        "<s>04 Mar 2030"
    );
    render("{{ raise_exception('no\\nway') }}", "2030-03-04", REQUEST).assert_fails(1, "no way");
    render("\n", "2030-03-04", REQUEST).assert_fails(1, "t.jinja is empty");
    render("x", "4/3/2030", REQUEST).assert_fails(1, "YYYY-MM-DD");
    render("x", "2030-03-04", "{}").assert_fails(1, "messages");
    sandbox.call("prompt llama.gguf", &[], REQUEST).assert_fails(1, "--chat-template-file");
}

#[test]
fn prompt_reads_a_request_as_the_server_does() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jinja", "{{ enable_thinking }} {{ tools is none }} {{ messages[1].reasoning_content }}");
    let mut request = json!({
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho", "reasoning": "Hm"}],
        "tools": [{"type": "function", "function": {"name": "wave"}}],
        "tool_choice": "none",
        "reasoning_effort": "none",
    });
    let render =
        |request: String| sandbox.call("prompt llama.gguf --chat-template-file t.jinja", &[], request);
    assert_eq!(render(request.to_string()).text(), "False True Hm");
    request["mirostat"] = 2.into();
    render(request.to_string()).assert_fails(1, "`mirostat` is not supported");
    render("{".into()).assert_fails(1, "not JSON");
}

#[test]
fn prompt_says_when_the_model_would_get_what_the_template_drops() {
    let sandbox = Sandbox::new();
    let request = json!({
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "wave"}}],
    });
    let outcome = sandbox.call("prompt llama.gguf --chat-template-file chat.jinja", &[], request.to_string());
    assert_eq!(outcome.text(), "user: Hi\n>");
    assert!(outcome.stderr.contains("what this template drops"), "{}", outcome.stderr);
}
