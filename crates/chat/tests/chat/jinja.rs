//! The template language, against what Python's Jinja and `json.dumps` print.

use serde_json::json;
use weftline_chat::{ChatRequest, Error, Message, Template};
use weftline_gguf::Metadata;

use crate::{hello, render};

#[test]
fn expressions_print_as_in_python() {
    let mut request = hello();
    request.chat_template_kwargs.insert("x".into(), json!({"z": "a<b é", "a": [1, 2]}));
    request
        .chat_template_kwargs
        .insert("odd".into(), json!([1e-7, 1e16, 2.0, null, true, {}, [], "\"\n\u{1}🦉"]));
    let cases = [
        (r"{{ 'a\n\nb\n' | indent(2, first=true) }}|{{ 'a\nb' | indent }}", "  a\n\n  b\n|a\n    b"),
        ("{{ ' a-b '.strip().split('-')[-1].startswith(('b','c')) }}", "True"),
        ("{{ x | tojson }}", r#"{"z": "a<b é", "a": [1, 2]}"#),
        ("{{ x | tojson(ensure_ascii=True, sort_keys=True) }}", r#"{"a": [1, 2], "z": "a<b \u00e9"}"#),
        ("{{ x | tojson(separators=(',', ':')) }}", r#"{"z":"a<b é","a":[1,2]}"#),
        ("{{ x | tojson(indent=1) }}", "{\n \"z\": \"a<b é\",\n \"a\": [\n  1,\n  2\n ]\n}"),
        ("{{ odd | tojson(true) }}", r#"[1e-07, 1e+16, 2.0, null, true, {}, [], "\"\n\u0001\ud83e\udd89"]"#),
        (
            "{{ odd[0] }} {{ odd[1] | string }} {{ none }} {{ x }}",
            "1e-07 1e+16 None {'z': 'a<b é', 'a': [1, 2]}",
        ),
        ("{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }}", "True False True"),
        ("{{ strftime_now('%d %b %Y, %A %B %-d') }}", "04 Mar 2030, Monday March 4"),
        ("a\r\n  {% if true %}\r\nb\n  {% endif %}\nc\n", "a\nb\nc"),
        ("a {%- generation -%} b {% endgeneration %}\n{{ '{% generation %}' }}", "ab {% generation %}"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        (
            "{{ 7 // 2 * 3 }} {{ 2 * 'ab' }} {{ 2 * 3 ** 2 }} {{ range(*[1, 3]) | join(*['-']) }}",
            "9 abab 18 1-2",
        ),
        (
            "{{ ([1] + [2, 3])[1:] }} {{ ['a ', ' b'] | map('trim') | list }} {{ 1 < 2 < 2 }}",
            "[2, 3] ['a', 'b'] False",
        ),
        (
            "{% for n in [1, [2, [3]], 4] if n != 4 recursive %}{% if n is iterable %}{{ loop(n) }}{% else %}{{ n }}{% endif %}{% endfor %}",
            "123",
        ),
        (
            "{% macro add(ns, n=1) %}{% set ns.x = ns.x + n %}{% endmacro %}{% set a = namespace(x=1) %}{{ add(a) }}{{ add(ns=a, n=5) }}{{ a.x }}",
            "7",
        ),
        (
            "{% macro twice() %}{{ caller(1) ~ caller(2) }}{% endmacro %}{% call(n) twice() %}{{ '{:>2}'.format(n) }}{% endcall %}",
            " 1 2",
        ),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source, &request).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_refusal_carries_the_templates_message() {
    let source = "{% macro check() %}{{ raise_exception('No ' + 'greetings') }}{% endmacro %}{{ check() }}";
    assert!(matches!(render(source, &hello()), Err(Error::Refused(message)) if message == "No greetings"));
}

#[test]
fn broken_templates_and_dates_are_errors() {
    for source in ["{% if %}", "{{ 'open", "{{ 'é\\", "{% generation %}", "{%"] {
        assert!(matches!(Template::new(source), Err(Error::Syntax(_))), "{source}");
    }
    assert!(matches!(Template::new("").unwrap().date("2030-13-01"), Err(Error::Date(_))));
}

#[test]
fn without_a_date_the_clock_is_read() {
    let year = Template::new("{{ strftime_now('%Y') }}").unwrap().render(&hello()).unwrap();
    assert!(year.text().parse::<u32>().unwrap() >= 2025);
}

#[test]
fn metadata_gives_the_default_and_the_tool_template() {
    let mut metadata = Metadata::new();
    assert!(matches!(Template::from_gguf(&metadata), Err(Error::NoTemplate)));
    metadata.insert("tokenizer.chat_template", "plain");
    metadata.insert("tokenizer.chat_template.tool_use", "tools");
    let with_tool =
        ChatRequest::new([Message::user("?")]).tool(weftline_chat::Tool::function("f", "", json!({})));
    let template = Template::from_gguf(&metadata).unwrap();
    assert_eq!(template.render(&hello()).unwrap().text(), "plain");
    assert_eq!(template.render(&with_tool).unwrap().text(), "tools");
}
