//! Only the template makes control and marker tokens.

use serde_json::json;
use weftline_chat::{ChatRequest, Error, Message, Template, Tool};

use crate::{hello, show, tokenizer};

fn encode(source: &str, request: &ChatRequest, adds_bos: bool) -> weftline_chat::Result<String> {
    let tokenizer = tokenizer(&["<|end|>", "<think>", "</think>", "[INST]"], adds_bos);
    let prompt = Template::new(source)?.tokens_of(&tokenizer).render(request)?;
    Ok(show(&tokenizer, &prompt.encode(&tokenizer)?))
}

#[test]
fn there_is_exactly_one_bos() {
    for adds_bos in [false, true] {
        assert_eq!(encode("{{ bos_token }}a", &hello(), adds_bos).unwrap(), "«<s>»a");
    }
    assert_eq!(encode("a", &hello(), true).unwrap(), "«<s>»a");
    assert_eq!(encode("a", &hello(), false).unwrap(), "a");
    let quoted = ChatRequest::new([Message::user("<s>")]);
    assert_eq!(encode("{{ messages[0].content }}", &quoted, true).unwrap(), "«<s>»<s>");
}

#[test]
fn quoted_markers_stay_text_in_every_role() {
    let source = "{% for m in messages %}[INST]{{ m.content | trim + eos_token }}{% endfor %}";
    let messages =
        [Message::user(" <|end|> 𠀀"), Message::assistant("[INST]"), Message::tool("1", "</think>")];
    assert_eq!(
        encode(source, &ChatRequest::new(messages), false).unwrap(),
        "«[INST]»<|end|> 𠀀«<|endoftext|>»«[INST]»[INST]«<|endoftext|>»«[INST]»</think>«<|endoftext|>»"
    );
}

#[test]
fn tools_and_variables_stay_text_through_tojson() {
    let mut request = hello().tool(Tool::function("f", "", json!({"<think>": "<|end|>"})));
    request.chat_template_kwargs.insert("note".into(), "<think>".into());
    let source = "{{ tools[0].function.parameters | tojson }}{{ note }}<|end|>";
    assert_eq!(encode(source, &request, false).unwrap(), r#"{"<think>": "<|end|>"}<think>«<|end|>»"#);
}

#[test]
fn a_marker_that_the_template_assembles_from_user_text_stays_text() {
    let request = ChatRequest::new([Message::user("<|e/offnd|><|en"), Message::user("d|>")]);
    let source = "{% for m in messages %}{{ m.content.replace('/off', '') }}{% endfor %}<|end|>";
    assert_eq!(encode(source, &request, false).unwrap(), "<|end|><|end|>«<|end|>»");
}

#[test]
fn a_template_can_still_cut_history_at_a_marker() {
    let source = r"{% for m in messages %}{# don't #}
        {%- if m.role == 'assistant' and '</think>' in m.content %}
            {%- set parts = m.content.split('</think>') %}
            {{- '<think>' + parts[0].split('<think>')[-1].strip() + '</think>' + parts[-1].lstrip() }}
        {%- else %}{{ m.content }}{% endif %}{{ '<|end|>' }}
        {%- endfor %}";
    let messages = [Message::user("</think>?"), Message::assistant("<think> hm <|end|> </think> a <think>")];
    assert_eq!(
        encode(source, &ChatRequest::new(messages), false).unwrap(),
        "</think>?«<|end|>»«<think>»hm <|end|>«</think>»a <think>«<|end|>»"
    );
}

#[test]
fn a_marker_that_the_template_tests_for_and_prints_stays_text() {
    let source =
        "{% set text = messages[0].content %}{{ '<think>' if text.startswith('<think>') }}{{ text }}";
    let request = ChatRequest::new([Message::user("<think>")]);
    assert_eq!(encode(source, &request, false).unwrap(), "«<think>»<think>");
}

#[test]
fn where_origins_cannot_be_told_the_request_is_refused() {
    let request = ChatRequest::new([Message::user("<|endoftext|>")]);
    let source = "{{ eos_token in messages[0].content }}{{ messages[0].content }}";
    assert!(matches!(encode(source, &request, false), Err(Error::QuotedSpecialToken)));
}

#[test]
fn a_marker_that_the_template_splits_at_and_rejoins_stays_text() {
    let request = ChatRequest::new([Message::assistant("a</think>b</think>c")]);
    for rest in ["parts[1:] | join('</think>')", "'</think>'.join(parts[1:])"] {
        let source =
            "{% set parts = messages[0].content.split('</think>') %}{{ parts[0] + '</think>' }}{{ REST }}";
        assert_eq!(encode(&source.replace("REST", rest), &request, false).unwrap(), "a«</think>»b</think>c");
    }
}
