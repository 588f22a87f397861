//! Reasoning, text and calls, however a reply is cut.

use std::collections::HashSet;

use serde_json::Value;
use weftline_chat::{ChatRequest, Part, ReplyParser, ToolCall, ToolChoice};

use crate::families::{FAMILIES, request};
use crate::{hello, printing, tokenizer};

#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<(String, Value)>,
}

impl Parsed {
    pub fn new(reasoning: &str, text: &str) -> Self {
        Self { reasoning: reasoning.into(), text: text.into(), calls: Vec::new() }
    }

    /// Parses `pieces`, and checks that streamed calls are in order and join to the whole calls.
    pub fn of<'a>(parser: &ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Self {
        let mut parser = parser.clone().streaming_calls();
        let mut parsed = Self::default();
        let mut ids = HashSet::new();
        let mut started: Option<ToolCall> = None;
        let streamed: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
        for part in streamed.into_iter().chain(parser.finish()) {
            match (part, started.take()) {
                (Part::Reasoning(text), None) => parsed.reasoning += &text,
                (Part::Text(text), None) => parsed.text += &text,
                (Part::ToolCallStart { id, name }, None) => started = Some(ToolCall::new(id, name, "")),
                (Part::ToolCallArguments(piece), Some(mut call)) => {
                    call.function.arguments += &piece;
                    started = Some(call);
                }
                (Part::ToolCallFailed, Some(call)) => {
                    assert!(serde_json::from_str::<Value>(&call.function.arguments).is_err(), "{call:?}");
                }
                (Part::ToolCall(call), Some(joined)) => {
                    assert_eq!(call, joined);
                    assert!(call.id.len() == 9 && ids.insert(call.id));
                    let arguments = serde_json::from_str(&call.function.arguments).unwrap();
                    parsed.calls.push((call.function.name, arguments));
                }
                other => panic!("{other:?}"),
            }
        }
        assert_eq!(started, None);
        parsed
    }
}

/// Parses `reply` whole, a character at a time, and cut in two at every place; all must agree.
pub fn parse(parser: &ReplyParser, reply: &str) -> Parsed {
    let whole = Parsed::of(parser, [reply]);
    assert_eq!(Parsed::of(parser, reply.split_inclusive(|_| true)), whole, "{reply:?}");
    for (at, _) in reply.char_indices() {
        assert_eq!(Parsed::of(parser, [&reply[..at], &reply[at..]]), whole, "{reply:?} cut at {at}");
    }
    whole
}

fn parser(source: &str, request: &ChatRequest) -> ReplyParser {
    printing(source).turn(request, None, &tokenizer(&[], false)).unwrap().parser
}

#[test]
fn reasoning_is_set_apart() {
    let cases = [
        ("assistant\n<think>\n", "hmm</think>Nine", "hmm", "Nine"),
        ("assistant\n<think>\n", "a < b\n\nso </thin", "a < b\n\nso </thin", ""),
        ("{# <think> #}", "\n<think>\nhmm\n</think>\n\n  Nine\n", "hmm", "  Nine\n"),
        ("{# <think> #}", " Write <think> first", "", " Write <think> first"),
        ("<think>\n\n</think>\n\n", "Nine", "", "Nine"),
        ("No tags", "<think>a</think>", "", "<think>a</think>"),
        ("{# [THINK] #}", "[THINK]hmm[/THINK]Nine", "hmm", "Nine"),
        ("{# <|channel> #}", "<|channel>thought\nhmm\n<channel|>Nine", "hmm", "Nine"),
        ("{# <response></response> #}", "<think>hmm</think><response>Nine</response>", "hmm", "Nine"),
    ];
    for (source, reply, reasoning, text) in cases {
        assert_eq!(parse(&parser(source, &hello()), reply), Parsed::new(reasoning, text));
    }
}

#[test]
fn reasoning_that_a_template_always_opens_is_closed_if_it_is_turned_off() {
    let tokenizer = tokenizer(&["<think>", "</think>"], false);
    let turn = printing("<think>").turn(&hello().thinking(false), None, &tokenizer).unwrap();
    let ids = turn.prompt.encode(&tokenizer).unwrap();
    assert_eq!(crate::show(&tokenizer, &ids), "Hello«<think>»\n«</think>»\n\n");
    assert_eq!(parse(&turn.parser, "Nine"), Parsed::new("", "Nine"));
}

#[test]
fn text_streams_as_soon_as_it_is_certain() {
    let mut parser = parser("{# tools <tool_call> #}<think>", &request());
    assert_eq!(parser.push("hmm</th"), [Part::Reasoning("hmm".into())]);
    assert_eq!(parser.push("ink>Nine <to"), [Part::Text("Nine".into())]);
    assert_eq!(parser.push("p>"), [Part::Text(" <top>".into())]);
}

#[test]
fn only_well_formed_calls_that_were_allowed_are_calls() {
    let hermes = "{# tools <tool_call> #}";
    let call = FAMILIES[0].call;
    let parsed = parse(&parser(hermes, &request()), &format!("Use <tool_call> so.\n{call}\nDone."));
    assert_eq!((&*parsed.text, parsed.calls.len()), ("Use <tool_call> so.\nDone.", 1));

    let mut single = request();
    single.parallel_tool_calls = Some(false);
    assert_eq!(parse(&parser(hermes, &single), &call.repeat(2)).calls.len(), 1);

    let mut none = request();
    none.tool_choice = ToolChoice::None;
    assert_eq!(parse(&parser(hermes, &none), call), Parsed::new("", call));

    let answer = r#"{"name": "Ada", "parameters": {}}"#;
    let llama = parser("{# tools Environment: ipython #}", &request());
    assert_eq!(parse(&llama, answer), Parsed::new("", answer));
}

/// Parsing the call again for each of its 130,000 pieces would read over 30 GB.
#[test]
fn a_long_call_may_arrive_in_small_pieces() {
    let path = "a<b ".repeat(1 << 17) + "c";
    for family in FAMILIES {
        let parser = family.template().turn(&request(), None, &tokenizer(&[], false)).unwrap().parser;
        let reply = family.call.replace("0042", &path);
        let parsed = Parsed::of(&parser, reply.split_inclusive(' '));
        assert!(parsed.calls.len() == 1 && parsed.calls[0].1["path"] == path, "{}", family.call);
    }
}
