//! Templates and requests that ask for too much are refused within the memory cap.

use serde_json::{Value, json};
use weftline_chat::{ChatRequest, Message, Template, Tool, ToolCall, ToolChoice, Turn};
use weftline_testkit::{assert_refused, capped};

use crate::{hello, render, tokenizer};

/// Makes `ns.x` anew `times` times, and then prints `result`.
fn grown(start: &str, step: &str, times: u32, result: &str) -> String {
    let grow = format!("{{% for _ in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}");
    format!("{{% set ns = namespace(x={start}) %}}{grow}{{{{ {result} }}}}")
}

#[test]
fn a_template_cannot_work_or_grow_without_end() {
    let doubled = |result| grown("'a' * 999", "[ns.x, ns.x]", 60, result);
    let cases = [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(), "steps"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion"),
        ("{% set x %}{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}{% endset %}".into(), "steps"),
        ("{{ 'a' * 2000000 }}".into(), "printed 2000000 bytes"),
        ("{{ 'a' | indent(99999999999) }}".into(), "indent: the text"),
        ("{{ ('\n' * 99999) | indent(width=99999, blank=true) }}".into(), "indent: the text"),
        ("{{ [[1]] | tojson(indent=' ' * 99) }}".into(), "64 bytes"),
        (r"{{ ('\x01' * 99999999) | tojson }}".into(), "tojson: the text"),
        (grown("'a'", "ns.x ~ ns.x", 60, "1"), "steps"),
        (doubled("ns.x"), "string: the text"),
        (doubled("ns.x | string"), "string: the text"),
        (doubled("ns.x | tojson"), "tojson: the text"),
        (doubled("raise_exception(ns.x)"), "string: the text"),
        (grown("1", "[ns.x]", 200, "ns.x | tojson"), "levels deep"),
        ("a".repeat((256 << 10) + 1), "has 262145 bytes"),
    ];
    for (source, expected) in cases {
        assert_refused(expected, || render(&source, &hello()));
    }
}

#[test]
fn no_chain_overflows_the_stack() {
    let links = ["+x", ".a", "|trim", " and x", "()", "[0]", " if x", " if x else x", " is odd", "~'a'"];
    let mut chains = links.map(|link| ("{{ x", link, " }}")).to_vec();
    chains.extend([("{{ ", "-", "1 }}"), ("{{ ", "not ", "1 }}"), ("{% for ", "(", "a in x %}")]);
    chains.push(("{% if x %}", "{%- elif x %}", "{% endif %}"));
    chains.push(("{% raw %} endraw {# {% endraw %}{{ ", "-", "1 }}"));
    for (start, link, end) in chains {
        let compile = |count| Template::new(&[start, &link.repeat(count), end].concat());
        assert_refused("over 400", || compile(20_000));
        // The longest that is let through must be safe.
        let is_let_through = |&count: &usize| !compile(count).is_err_and(|it| it.to_string().contains("400"));
        assert!((1..=400).rev().find(is_let_through) >= Some(99), "{link}");
    }
}

#[test]
fn a_long_conversation_gets_more_steps_but_not_without_end() {
    let source = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}";
    let of_length = |count| render(source, &ChatRequest::new(vec![Message::user(""); count]));
    of_length(2100).unwrap();
    assert_refused("limit of 20000000 steps", || of_length(10_000));
}

#[test]
fn a_long_request_may_make_a_long_prompt() {
    let request = ChatRequest::new([Message::user("a".repeat(8 << 20))]);
    let printed = capped(|| render("{{ messages[0].content | trim | tojson | string }}", &request));
    assert_eq!(printed.unwrap().len(), (8 << 20) + 2);
}

#[test]
fn a_template_with_too_many_marked_literals_is_not_searched() {
    let source = "{{ '<s>' in messages[0].content }}".repeat(513) + "<s>";
    let prompt = Template::new(&source).unwrap().render(&ChatRequest::new([Message::user("<s>")])).unwrap();
    assert_refused("quotes the model's markers", || prompt.encode(&tokenizer(&[], false)));
}

fn forced(parameters: Value) -> weftline_chat::Result<Turn> {
    let mut request = hello().tool(Tool::function("f", "", parameters));
    request.tool_choice = ToolChoice::Required;
    Template::new("{# tools <parameter= #}")?.turn(&request, None, &tokenizer(&[], false))
}

#[test]
fn a_grammar_cannot_outgrow_its_request() {
    let properties =
        |count: u32, schema: Value| (0..count).map(|n| (n.to_string(), schema.clone())).collect();
    let schema = |properties: Value, long: Value| json!({"properties": properties, "$defs": {"long": long}});
    let (shared, numbers) = (json!({"$ref": "#/$defs/long"}), Value::from_iter(0..100_000));
    assert_refused("over 1000 parameters", || forced(schema(properties(1001, json!({})), json!({}))));
    for long in [json!({"enum": numbers}), json!({"enum": vec!["a"; 100_000]})] {
        assert_refused("grammar of the `tools`", || forced(schema(properties(1000, shared.clone()), long)));
    }
    let circular = json!({"enum": numbers, "anyOf": [shared, shared]});
    capped(|| forced(schema(properties(1, shared), circular))).unwrap();
}

#[test]
fn calls_that_become_messages_do_not_each_repeat_the_text() {
    let mut message = Message::assistant("a".repeat(1 << 20));
    message.tool_calls = vec![ToolCall::new("1", "f", "{}"); 2000];
    let template = Template::new("{# tools Environment: ipython #}").unwrap();
    let turn = capped(|| template.turn(&ChatRequest::new([message]), None, &tokenizer(&[], false))).unwrap();
    let texts = turn.request.messages.iter().map(|message| message.text().len());
    assert_eq!((texts.len(), texts.sum()), (2000, 1 << 20));
}
