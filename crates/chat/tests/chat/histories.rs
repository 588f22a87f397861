//! No part of a conversation is silently lost, whatever the template prints.

use serde_json::{Value, json};
use weftline_chat::{ChatRequest, Message, Template, ToolCall};

use crate::{render, tokenizer};

/// Prints a message's calls in the Hermes format.
const CALLS: &str = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}";

/// Shortens each call that [`CALLS`] printed to its name and arguments.
fn abridged(prompt: &str) -> String {
    prompt.replace(r#"<tool_call>{"name": "f", "arguments": "#, "f").replace("}</tool_call>", "")
}

/// A template with Hermes tool calls that prints `role(BODY)` for each message.
fn each_message(body: &str) -> String {
    let body = body.replace("CALLS", CALLS);
    format!("{{# tools <tool_call> #}}{{% for m in messages %}}{{{{ m.role }}}}({body}){{% endfor %}}")
}

fn prompt(source: &str, messages: impl IntoIterator<Item = Message>) -> weftline_chat::Result<String> {
    let turn = Template::new(source)?.turn(&ChatRequest::new(messages), None, &tokenizer(&[], false))?;
    Ok(abridged(turn.prompt.text()))
}

fn calling(text: &str) -> Message {
    Message::assistant(text).tool_call(ToolCall::new("call_7f3a9c21d4e8", "f", r#"{"a": 1}"#))
}

fn result() -> Message {
    Message::tool("call_7f3a9c21d4e8", "R")
}

fn reasoned(reasoning: &str, mut message: Message) -> Message {
    message.reasoning_content = Some(reasoning.to_owned());
    message
}

fn message(json: Value) -> Message {
    serde_json::from_value(json).unwrap()
}

#[test]
fn reasoning_goes_to_the_field_that_the_template_reads() {
    let request = ChatRequest::new([Message::user("U"), reasoned("Hm", calling("")), result()]);
    for field in ["m.reasoning_content", "m.thinking", "m['thinking']", "m.get('reasoning', '')"] {
        let source = each_message(&format!("{{{{ {field} }}}}{{{{ m.content }}}}CALLS"));
        let expected = r#"user(U)assistant(Hmf{"a": 1})tool(R)"#;
        assert_eq!(abridged(&render(&source, &request).unwrap()), expected);
        assert_eq!(prompt(&source, request.messages.clone()).unwrap(), expected);
    }
}

#[test]
fn reasoning_goes_to_a_content_part_if_the_template_reads_that() {
    let source = each_message(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}\
         {{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
    );
    let messages = [Message::user("U"), reasoned("Hm", Message::assistant("A")), Message::user("V")];
    assert_eq!(prompt(&source, messages).unwrap(), "user(U)assistant([THINK]Hm[/THINK]A)user(V)");
}

#[test]
fn the_current_turn_s_reasoning_becomes_text_if_the_template_reads_none() {
    let messages = [
        Message::user("U"),
        reasoned("Old", Message::assistant("A")),
        Message::user("V"),
        reasoned("New", calling("B")),
        result(),
    ];
    for (sign, text) in [("", "New\n\nB"), ("{# <think> #}", "<think>\nNew\n</think>\n\nB")] {
        assert_eq!(
            prompt(&(each_message("{{ m.content }}CALLS") + sign), messages.clone()).unwrap(),
            format!(r#"user(U)assistant(A)user(V)assistant({text}f{{"a": 1}})tool(R)"#)
        );
    }
}

#[test]
fn a_system_message_that_is_printed_only_beside_a_last_user_message_is_kept() {
    let source = "{% for m in messages if m.role != 'system' %}{{ m.role }}(\
        {% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}:{% endif %}\
        {{ m.content }}){% endfor %}";
    let cases = [
        (vec![Message::system("S")], "user(S)"),
        (vec![Message::system("S"), Message::user("U")], "user(S:U)"),
        (vec![Message::system("S"), Message::user("U"), Message::assistant("A")], "user(S\n\nU)assistant(A)"),
    ];
    for (messages, expected) in cases {
        assert_eq!(render(source, &ChatRequest::new(messages.clone())).unwrap(), expected);
        assert_eq!(prompt(source, messages).unwrap(), expected);
    }
}

#[test]
fn text_calls_and_results_move_to_where_the_template_prints_them() {
    let cases = [
        (
            "{% if m.tool_calls %}CALLS{% else %}{{ m.content }}{% endif %}",
            r#"user(U)assistant(A)assistant(f{"a": 1})tool(R)"#,
        ),
        (
            "{% if m.content %}{{ m.content }}{% else %}CALLS{% endif %}",
            "user(U)assistant(A\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>)tool(R)",
        ),
        (
            "{{ m.content if m.role != 'tool' }}CALLS",
            "user(U)assistant(Af{\"a\": 1})user(<tool_response>\nR\n</tool_response>)",
        ),
    ];
    for (body, expected) in cases {
        assert_eq!(
            prompt(&each_message(body), [Message::user("U"), calling("A"), result()]).unwrap(),
            expected
        );
    }
}

#[test]
fn a_message_that_cannot_reach_the_prompt_is_an_error() {
    let messages = [Message::user("First"), Message::assistant("A"), Message::user("Last")];
    for source in ["{{ messages[-1].content }}", "chatml"] {
        let error = prompt(source, messages.clone()).unwrap_err().to_string();
        assert!(error.contains(r#"leaves out the message that starts with "First""#), "{error}");
    }
}

#[test]
fn histories_that_agents_send_pass_a_template_that_wants_alternating_roles_and_short_ids() {
    let checks = "{% set ns = namespace(due='user') %}{% for m in messages %}\
        {% if m.role == 'tool' %}{{ raise_exception('Id') if m.tool_call_id | length != 9 }}\
        {% elif not m.tool_calls %}{{ raise_exception('Order') if m.role != ns.due or not m.content }}\
        {% set ns.due = 'assistant' if m.role == 'user' else 'user' %}{% endif %}{% endfor %}";
    let source = checks.to_owned()
        + &each_message(
            "{{ m.content }}{{ m.tool_call_id }}CALLS{% for c in m.tool_calls %}{{ c.id }}{% endfor %}",
        );
    let exchange = r#"assistant(f{"a": 1}id0000000)tool(Rid0000000)"#;
    let cases = [
        (vec![calling(""), result()], exchange.to_owned()),
        (vec![calling(""), result(), Message::user("V")], format!("{exchange}assistant( )user(V)")),
        (vec![Message::assistant(""), Message::user("V")], "assistant( )user(V)".to_owned()),
        (vec![Message::assistant("A"), Message::assistant("B")], "assistant(A\n\nB)".to_owned()),
        (
            vec![Message::assistant("A"), calling(""), result(), Message::assistant("B")],
            format!("{exchange}assistant(A\n\nB)"),
        ),
    ];
    for (rest, expected) in cases {
        let messages = [Message::user("U")].into_iter().chain(rest);
        assert_eq!(prompt(&source, messages).unwrap(), format!("user(U){expected}"));
    }
    let greeting = [Message::assistant("A"), Message::user("U")];
    assert_eq!(prompt(&source, greeting).unwrap(), "user( )assistant(A)user(U)");
}

#[test]
fn a_template_that_shares_a_known_tag_but_not_its_syntax_gets_the_fallback() {
    let cases = [
        ("<tool_call>NAME<sep>ARGUMENTS</tool_call>", true),
        ("{# Environment: ipython #}<function=NAME>ARGUMENTS</function>", true),
        ("<x:tool_call><function=NAME><parameter=text>TEXT</parameter></function></x:tool_call>", true),
        ("<tool_call><function=NAME><parameter=text>TEXT</parameter></function></tool_call>", false),
    ];
    for (call, is_fallback) in cases {
        let call = call
            .replace("NAME", "{{ c.function.name }}")
            .replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
            .replace("TEXT", "{{ c.function.arguments.text }}");
        let source = "{# tools #}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}";
        let template = Template::new(&source.replace("CALL", &call)).unwrap();
        let turn = template.turn(&crate::families::request(), None, &tokenizer(&[], false)).unwrap();
        assert_eq!(turn.prompt.text().contains("You can call the functions below"), is_fallback, "{call}");
    }
}

#[test]
fn a_level_of_effort_that_the_template_refuses_becomes_the_nearest() {
    let source = "{{ messages[0].content }}{{ reasoning_effort }}\
        {{ raise_exception('Bad effort') if reasoning_effort not in ['none', 'low', 'medium', 'xhigh'] }}";
    let turn = |level: &str| {
        let mut request = ChatRequest::new([Message::user("Level ")]);
        request.chat_template_kwargs.insert("reasoning_effort".to_owned(), level.into());
        Template::new(source)?.turn(&request, None, &tokenizer(&[], false))
    };
    for (asked, used) in [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")] {
        assert_eq!(turn(asked).unwrap().prompt.text(), format!("Level {used}"));
    }
    assert!(turn("much").unwrap_err().to_string().contains("Bad effort"));
}

#[test]
fn an_earlier_call_with_broken_arguments_keeps_their_text() {
    let call = Message::assistant("").tool_call(ToolCall::new("1", "f", r#"{"title": "ki"#));
    assert_eq!(
        prompt(&each_message("CALLS"), [call]).unwrap(),
        r#"assistant(f{"invalid_json": "{\"title\": \"ki"})"#
    );
}

#[test]
fn an_earlier_call_keeps_the_digits_of_a_long_integer() {
    let arguments = r#"{"a": "\" LONG \\", "b": [-LONG, 18446744073709551615], "c": LONG}"#;
    let expected = r#"assistant(f{"a": "\" LONG \\", "b": ["-LONG", 18446744073709551615], "c": "LONG"})"#;
    let long = "123456789012345678901234567890";
    let call = Message::assistant("").tool_call(ToolCall::new("1", "f", arguments.replace("LONG", long)));
    assert_eq!(prompt(&each_message("CALLS"), [call]).unwrap(), expected.replace("LONG", long));
}

#[test]
fn every_way_to_send_reasoning_is_read() {
    let text = json!({"type": "text", "text": "A"});
    let variants = [
        json!({"content": "A", "reasoning": "Hm"}),
        json!({"content": "A", "thinking": "Hm"}),
        json!({"content": "A", "reasoning_content": "", "reasoning": "Hm"}),
        json!({"content": "A", "reasoning_content": "Hm", "reasoning": "Hm"}),
        json!({"content": [{"type": "thinking", "thinking": "Hm"}, text]}),
        json!({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, text]}),
    ];
    for mut variant in variants {
        variant["role"] = "assistant".into();
        assert_eq!(message(variant), reasoned("Hm", Message::assistant("A")));
    }
}
