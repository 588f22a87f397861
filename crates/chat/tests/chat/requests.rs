//! How message dictionaries are read, and what templates see of them.

use serde_json::{Value, json};
use weftline_chat::{ChatRequest, Message, ToolCall};

use crate::{render, request_of};

fn parse(request: Value) -> weftline_chat::Result<ChatRequest> {
    request_of(&request).map_err(|error| weftline_chat::Error::Request(error.to_string()))
}

#[test]
fn parts_nulls_and_other_fields_are_accepted() {
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let request = json!({"model": "m", "tools": null, "messages": [{"role": "user", "content": parts, "tool_calls": null}]});
    assert_eq!(parse(request).unwrap(), ChatRequest::new([Message::user("a\nb")]));
}

#[test]
fn templates_see_arguments_as_an_object_and_the_switches() {
    let call = ToolCall::new("1", "f", r#"{"b": 1, "a": "x"}"#);
    let mut request = ChatRequest::new([Message::assistant("").tool_call(call)]).thinking(false);
    request.add_generation_prompt = false;
    assert_eq!(
        render(
            "{{ messages[0].tool_calls | tojson }} {{ enable_thinking }} {{ add_generation_prompt }}",
            &request
        )
        .unwrap(),
        r#"[{"id": "1", "type": "function", "function": {"name": "f", "arguments": {"b": 1, "a": "x"}}}] False False"#
    );
    assert_eq!(parse(json!({"messages": request.messages})).unwrap().messages, request.messages);
}

#[test]
fn null_content_stays_null_only_where_the_template_copes() {
    let request = parse(json!({"messages": [{"role": "assistant", "content": null}]})).unwrap();
    assert_eq!(render("{{ messages[0].content is none }}", &request).unwrap(), "True");
    assert_eq!(render("{{ 'a' + messages[0].content }}", &request).unwrap(), "a");
    assert_eq!(render("a{{ messages[0].content }}", &request).unwrap(), "a");
    assert_eq!(render("{{ messages[0].content | tojson }}", &request).unwrap(), "\"\"");
}

#[test]
fn bad_requests_name_their_fault() {
    let user = json!([{"role": "user", "content": "a"}]);
    let cases = [
        (json!({"messages": []}), "`messages` is empty"),
        (json!({"messages": [{"role": "narrator", "content": "a"}]}), "narrator"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "`image_url`"),
        (json!({"messages": [{"role": "user", "content": 4}]}), "`content`"),
        (json!({"messages": user, "tools": [{"type": "function"}]}), "a tool must"),
        (json!({"messages": user, "chat_template_kwargs": {"bos_token": "a"}}), "`bos_token`"),
    ];
    for (request, expected) in cases {
        let message = parse(request).and_then(|request| render("", &request)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
