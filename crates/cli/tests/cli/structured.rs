//! Structured output with `--json-schema`.

use crate::support::Sandbox;

const RUN: &str = "run llama.gguf Which? --backend reference --json-schema schema.json";

#[test]
fn only_the_conforming_answer_is_the_result() {
    let sandbox = Sandbox::new();
    sandbox.write("schema.json", r#"{"enum": ["up", "down"]}"#);
    sandbox.write("think.jinja", "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}");
    for flags in ["--raw", "--chat-template-file think.jinja --think off"] {
        let answer = sandbox.run(&format!("{RUN} {flags}")).json();
        assert!(answer == "up" || answer == "down", "{answer}");
    }
    // Token 73 is `h`.
    let thinking = format!("{RUN} --chat-template-file think.jinja --think on --bias 73=100 -n 5");
    let shown = sandbox.run(&thinking);
    assert!(shown.text() == "\n" && shown.stderr.contains("hhhhh\n"), "{}", shown.stderr);
    assert_eq!(sandbox.run(&format!("{thinking} --json")).json()["reasoning"], "hhhhh");
}

#[test]
fn a_bad_schema_is_refused() {
    let sandbox = Sandbox::new();
    for (schema, cause) in [("{", "not valid JSON"), (r#"{"pattern": "(a"}"#, "cannot be enforced")] {
        sandbox.write("schema.json", schema);
        sandbox.run(&format!("{RUN} --raw")).assert_fails(1, cause);
    }
}
