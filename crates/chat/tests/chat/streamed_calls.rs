//! The arguments of a tool call stream while the model writes them. That the pieces join to the whole call is
//! checked for every reply that any test parses, by `Parsed::of`.

use weftline_chat::{ChatRequest, Part, ReplyParser};

use crate::families::{FAMILIES, Family, request};
use crate::replies::parse;
use crate::tokenizer;

fn parser(family: &Family, request: &ChatRequest) -> ReplyParser {
    family.template().turn(request, None, &tokenizer(&[], false)).unwrap().parser
}

/// The parts that a streaming parser gives for `text`, when it arrives a character at a time.
fn stream(parser: &mut ReplyParser, text: &str) -> Vec<Part> {
    text.split_inclusive(|_| true).flat_map(|character| parser.push(character)).collect()
}

fn arguments(parts: &[Part]) -> String {
    let mut joined = String::new();
    for part in parts {
        if let Part::ToolCallArguments(piece) = part {
            joined += piece;
        }
    }
    joined
}

#[test]
fn a_string_streams_before_it_ends_and_a_cut_call_fails_with_its_text_kept() {
    for family in FAMILIES {
        let start = format!("{}a é <b", &family.call[..family.call.find("0042").unwrap()]);
        let mut parser = parser(family, &request()).streaming_calls();
        let parts = stream(&mut parser, &start);
        assert!(matches!(&parts[0], Part::ToolCallStart { name, .. } if name == "edit"), "{parts:?}");
        assert!(arguments(&parts).ends_with(r#""path":"a é <b"#), "{parts:?}");

        let rest = parser.finish();
        assert_eq!(rest[0], Part::ToolCallFailed);
        let mut message = weftline_chat::Message::assistant("");
        for part in parts.iter().chain(&rest) {
            message.push(part);
        }
        assert_eq!(message, weftline_chat::Message::assistant(start));
    }
}

#[test]
fn a_parser_gives_only_whole_calls_by_default() {
    for family in FAMILIES {
        let mut parser = parser(family, &request());
        let mut parts = stream(&mut parser, family.call);
        parts.extend(parser.finish());
        assert!(matches!(parts[..], [Part::ToolCall(_)]), "{parts:?}");
    }
}

#[test]
fn a_tagged_value_streams_only_as_far_as_it_is_certain() {
    let cases = [
        ("path>\n{\"a\": 1", r#"{"path":"{\"a\": 1"#),
        ("path>\nline\n</para", r#"{"path":"line"#),
        ("path>\nEnd with </function> here", r#"{"path":"End with"#),
        ("text>\nnul", "{"),
        ("text>\nnull and void", r#"{"text":"null and void"#),
        ("line>\n12", "{"),
        ("spans>\n[{\"at\": 0.5}", "{"),
        ("line>\n12\n</parameter>\n</function>", r#"{"line":12"#),
    ];
    for (rest, expected) in cases {
        let mut parser = parser(&FAMILIES[1], &request()).streaming_calls();
        let parts = stream(&mut parser, &format!("<tool_call>\n<function=edit>\n<parameter={rest}"));
        assert_eq!(arguments(&parts), expected, "{rest}");
    }
}

#[test]
fn what_may_be_prose_or_a_dropped_call_does_not_start_a_call() {
    let mut single = request();
    single.parallel_tool_calls = Some(false);
    let starts = [
        (0, r#"{"name": "edit", "arguments": {"path": "a"#),
        (0, r#"<tool_call>{"name": "other", "arguments": {"path": "a"#),
        (1, "<function=edit>\n<parameter=path>\nabc"),
        (3, r#"{"name": "Ada", "parameters": {"path": "a"#),
    ];
    for (family, start) in starts {
        assert_eq!(stream(&mut parser(&FAMILIES[family], &request()).streaming_calls(), start), []);
    }
    let twice = FAMILIES[0].call.repeat(2);
    assert_eq!(parse(&parser(&FAMILIES[0], &single), &twice).calls.len(), 1);
}

#[test]
fn numbers_keep_every_digit() {
    for number in ["123456789012345678901234567890", "-9223372036854775809", "0.12345678901234567890123"] {
        for family in FAMILIES {
            let mut parser = parser(family, &request());
            let mut parts = parser.push(&family.call.replace('7', number));
            parts.extend(parser.finish());
            let [Part::ToolCall(call)] = &parts[..] else { panic!("{parts:?}") };
            assert!(call.function.arguments.contains(&format!(r#""line":{number}"#)), "{call:?}");
        }
    }
}
