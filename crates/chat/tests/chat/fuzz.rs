//! Damaged replies, requests and templates.

use serde_json::{Value, json};
use weftline_chat::{ChatRequest, Grammar, Message, Template, ToolChoice};
use weftline_testkit::fuzz;
use weftline_testkit::mutate::{self, pick};

use crate::constraints::compile;
use crate::families::{FAMILIES, request};
use crate::replies::Parsed;
use crate::{request_of, tokenizer};

const TEMPLATE: &str = r"{{- bos_token }}{% set ns = namespace(last=0) %}
{%- macro show(call) %}{{ call.function.name }}({{ call.function.arguments | tojson(indent=2) | indent(2) }}){% endmacro %}
{%- if tools %}{{ tools | map(attribute='function') | list | tojson }}{{ strftime_now('%d %b') }}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('Too late: ' ~ loop.index) }}{% endif %}
    {%- set ns.last = ns.last + 1 %}{{ m.role | string }}
    {%- generation %}{{ m.content.split('</think>')[-1].strip()[:999] }}{% endgeneration %}
    {%- for call in m.tool_calls %}{{ show(call) }}{% endfor %}{{ '<|end|>' + '\n' * 2 }}
{%- endfor %}{% if enable_thinking %}<think>{% endif %}";

const SPECIAL_TOKENS: &[&str] = &["<|end|>", "<think>", "</think>"];

#[test]
fn a_damaged_reply_parses_the_same_however_it_is_cut() {
    let mut forced = request();
    let mut parsers = Vec::new();
    forced.tool_choice = ToolChoice::Required;
    for family in FAMILIES {
        for request in [&request(), &forced] {
            parsers.push((
                family,
                family.template().turn(request, None, &tokenizer(&[], false)).unwrap().parser,
            ));
        }
    }
    let words =
        ["<think>", "</think>", r"\u00e9", r"\ud83e", r"\x4", "<![CDATA[", "]]>", "True", "1e999", ";"];
    fuzz(10_000, |random| {
        let (family, parser) = pick(random, &parsers);
        let mut reply = format!("<think>é</think> {}", family.call.repeat(random.usize(1..3)));
        let words = [&words[..], family.special_tokens].concat();
        (0..random.u8(1..5)).for_each(|_| mutate::text(random, &mut reply, &words));
        let whole = Parsed::of(parser, [&*reply]);
        assert_eq!(Parsed::of(parser, reply.split_inclusive(|_| random.u8(..4) == 0)), whole, "{reply:?}");
        !whole.calls.is_empty()
    });
}

#[test]
fn arguments_cannot_nest_without_end() {
    for family in FAMILIES {
        let parser = family.template().turn(&request(), None, &tokenizer(&[], false)).unwrap().parser;
        let deep = format!("{}{}", &family.call[..family.call.find('7').unwrap()], "[".repeat(100_000));
        assert_eq!(Parsed::of(&parser, [&*deep]), Parsed::new("", &deep));
    }
}

fn conversation() -> Value {
    let call = json!({"id": "1", "function": {"name": "edit", "arguments": "{\"path\": \"<|end|>\"}"}});
    json!({
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
            {"role": "user", "content": "Go </think>", "name": "Ada"},
            {"role": "assistant", "content": null, "reasoning": "hm", "tool_calls": [call, call]},
            {"role": "tool", "tool_call_id": "1", "content": "<|end|>"},
        ],
        "tools": request().tools, "chat_template_kwargs": {"enable_thinking": true},
    })
}

#[rustfmt::skip]
const FIELDS: &[&str] = &[
    "system", "user", "assistant", "tool", "auto", "none", "strict", "$ref", "#", "#/$defs/span", "anyOf", "enum",
    "const", "type", "string", "null", "object", "required", "additionalProperties", "<|end|>", "</think>",
];

#[test]
fn any_value_of_a_chat_request_may_change() {
    let mut seeds = [conversation(), conversation()];
    seeds[1]["answer_schema"] = json!({"enum": ["up", 1]});
    let with_sign = |sign| Template::new(&format!("{{# {sign} #}}{TEMPLATE}")).unwrap();
    let templates: Vec<_> = FAMILIES.iter().map(|family| family.sign).chain([""]).map(with_sign).collect();
    let tokenizer = tokenizer(SPECIAL_TOKENS, true);
    fuzz(1000, |random| {
        let mut body = pick(random, &seeds).clone();
        (0..random.u8(1..4)).for_each(|_| mutate::json(random, &mut body, FIELDS));
        let Ok(mut request) = request_of(&body) else { return false };
        let answer = body.get("answer_schema").cloned().map(Grammar::JsonSchema);
        if answer.is_none() {
            request.tool_choice = ToolChoice::Required;
        }
        let Ok(turn) = pick(random, &templates).turn(&request, answer, &tokenizer) else { return false };
        // The template ends each message, and nothing that the request says may do so.
        let ids = turn.prompt.encode(&tokenizer).unwrap();
        let end = tokenizer.special_token_id("<|end|>");
        assert!(ids.iter().filter(|&&id| Some(id) == end).count() <= turn.request.messages.len());
        turn.grammar.is_none_or(|grammar| compile(&grammar, &tokenizer).is_ok_and(|mut it| it.mask().is_ok()))
    });
}

#[test]
fn any_part_of_a_template_may_change() {
    #[rustfmt::skip]
    let words = [
        "{{", "}}", "{%", "%}", "{#", "#}", "{% raw %}", "{% endraw %}", "{% generation %}", "99999999999", " ** 99",
        " | string", " | tojson", " | indent(99)", " | list", " | join('<')", "[::-1]", "[::0]", " // 0", "'<'", "%",
        "{% break %}", "{% continue %}", "{% with %}", "{% endwith %}", "loop", "ns", "[ns]", " * 99999999", " | sort",
    ];
    let plain = ChatRequest::new([Message::user("Hi")]);
    let requests = [request_of(&conversation()).unwrap(), plain];
    let tokenizer = tokenizer(SPECIAL_TOKENS, true);
    fuzz(3000, |random| {
        let mut source = TEMPLATE.to_owned();
        (0..random.u8(1..3)).for_each(|_| mutate::text(random, &mut source, &words));
        let turn = Template::new(&source).and_then(|it| it.turn(pick(random, &requests), None, &tokenizer));
        turn.and_then(|turn| turn.prompt.encode(&tokenizer)).is_ok()
    });
}
