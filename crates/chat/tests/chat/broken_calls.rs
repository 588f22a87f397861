//! A tool call with a small mistake gives the intended call or stays text. It never gives a wrong value.

use serde_json::{Value, json};
use weftline_chat::{ReplyParser, Tool, ToolChoice};

use crate::replies::{Parsed, parse};
use crate::{hello, printing, tokenizer};

const HERMES: &str = "<tool_call>";
const QWEN: &str = "<tool_call><parameter=";
const MINICPM: &str = "<param name=";
const GLM: &str = "<tool_call><arg_key>";
const LLAMA: &str = "Environment: ipython";

fn parser(sign: &str, choice: ToolChoice) -> ReplyParser {
    let properties =
        json!({"title": {"type": "string"}, "body": {"type": "string"}, "pages": {"type": "integer"}});
    let mut request = hello().tool(Tool::function("save_note", "", json!({"properties": properties})));
    request.tool_choice = choice;
    printing(&format!("{{# tools {sign} #}}")).turn(&request, None, &tokenizer(&[], false)).unwrap().parser
}

/// Asserts that `reply` is only calls with these arguments, however it is cut into pieces.
#[track_caller]
fn assert_calls(sign: &str, reply: &str, arguments: &[Value]) {
    let calls = arguments.iter().map(|arguments| ("save_note".to_owned(), arguments.clone())).collect();
    assert_eq!(
        parse(&parser(sign, ToolChoice::Auto), reply),
        Parsed { calls, ..Parsed::default() },
        "{reply}"
    );
}

#[track_caller]
fn assert_stays_text(sign: &str, reply: &str) {
    assert_eq!(parse(&parser(sign, ToolChoice::Auto), reply), Parsed::new("", reply));
}

/// A call in Qwen's format, whose first argument is `title` and goes on with `rest`.
fn qwen(rest: &str) -> String {
    format!("<tool_call>\n<function=save_note>\n<parameter=title>\n{rest}\n</function>\n</tool_call>")
}

#[test]
fn any_one_closing_tag_of_a_value_may_be_missing() {
    // The sign of a format, the start of a call, an argument, its closing tag, and the end of a call.
    let formats = [
        (
            QWEN,
            "<tool_call>\n<function=save_note>\n",
            "<parameter=K>\nV\n",
            "</parameter>\n",
            "</function>\n</tool_call>",
        ),
        (
            QWEN,
            "<tool_call><function=save_note>",
            "<parameter=K>V",
            "</parameter>",
            "</function></tool_call>",
        ),
        (MINICPM, "<function name=\"save_note\">", "<param name=\"K\">V", "</param>", "</function>"),
        (MINICPM, "<function name=\"save_note\">", "\n  <param name=\"K\">V", "</param>", "\n</function>"),
        (
            MINICPM,
            "<function name=\"save_note\">",
            "<param name=\"K\"><![CDATA[V]]>",
            "</param>",
            "</function>",
        ),
        (GLM, "<tool_call>save_note", "<arg_key>K</arg_key><arg_value>V", "</arg_value>", "</tool_call>"),
        (
            GLM,
            "<tool_call>save_note",
            "\n<arg_key>K</arg_key>\n<arg_value>V",
            "</arg_value>",
            "\n</tool_call>",
        ),
    ];
    let calls = [
        json!({"title": "kites", "pages": 2, "body": "a < b\n\n  c"}),
        json!({"body": "0042", "title": "x"}),
    ];
    for (sign, start, argument, close, end) in formats {
        let mut reply = String::new();
        for call in &calls {
            reply += start;
            for (key, value) in call.as_object().unwrap() {
                let text = value.as_str().map_or(value.to_string(), str::to_owned);
                reply += &argument.replace('K', key).replace('V', &text);
                reply += close;
            }
            reply = reply + end + "\n";
        }
        assert_calls(sign, &reply, &calls);
        for (at, _) in reply.match_indices(close) {
            assert_calls(sign, &[&reply[..at], &reply[at + close.len()..]].concat(), &calls);
        }
    }
}

#[test]
fn an_unclosed_value_is_recovered_under_a_grammar_too() {
    let parsed =
        parse(&parser(QWEN, ToolChoice::Required), &qwen("kites\n<parameter=pages>\n2\n</parameter>"));
    assert_eq!(parsed.calls, [("save_note".to_owned(), json!({"title": "kites", "pages": 2}))]);
}

#[test]
fn tags_that_a_closed_value_quotes_are_kept() {
    let whole_call = qwen("inner\n</parameter>\n<parameter=pages>\n9\n</parameter>");
    let values = [
        "End with </function> here",
        "End with\n</function>\n</tool_call>\nlike so",
        "Write <parameter=pages> first",
        "Start with <function=save_note> and go on",
        "Close with </parameter> always",
        "See <parameter=pages>9</parameter> there",
        &format!("Example:\n{whole_call}\nThat is all"),
    ];
    for value in values {
        let reply = qwen(&format!("{value}\n</parameter>\n<parameter=pages>\n2\n</parameter>"));
        assert_calls(QWEN, &reply, &[json!({"title": value, "pages": 2})]);
    }
    assert_calls(QWEN, &qwen("End with </function>"), &[json!({"title": "End with </function>"})]);
}

#[test]
fn other_slips_in_the_tags_give_the_intended_call() {
    let kites = [json!({"title": "kites"})];
    let call = qwen("kites\n</parameter>");
    assert_calls(QWEN, &call.replace("</function>", "</function>\n</function>"), &kites);
    assert_calls(QWEN, &call.replace("</function>\n", ""), &kites);
    assert_calls(QWEN, &(call.replace("</tool_call>", "") + &call), &[kites[0].clone(), kites[0].clone()]);
    assert_calls(GLM, "<tool_call>save_note<arg_key>title<arg_value>kites</arg_value></tool_call>", &kites);

    let untagged = call.replace("<tool_call>\n", "");
    let parsed = parse(&parser(QWEN, ToolChoice::Auto), &format!("Saving it now.\n\n{untagged}"));
    assert_eq!(parsed.text, "Saving it now.");
    assert_eq!(parsed.calls, [("save_note".to_owned(), kites[0].clone())]);
    assert_stays_text(QWEN, &format!("You could write {untagged}"));
    assert_stays_text(QWEN, &untagged.replace("save_note", "other"));
}

#[test]
fn a_call_whose_values_are_in_doubt_stays_text() {
    let doubtful = [
        "kites\n<parameter=unknown>\n2\n</parameter>",
        "kites\n<parameter=title>\nagain\n</parameter>",
        "kites\n</parameter>\n<parameter=title>\nagain\n</parameter>",
        "kites\n</parameter>\n</parameter>",
        "kites\n</parameter>\nand\n<parameter=pages>\n2\n</parameter>",
        "kites\n</parameter>\n<parameter name=\"pages\">\n2\n</parameter>",
        "kites\n<parameter=body>\nClose with </parameter> always\n</parameter>",
    ];
    for rest in doubtful {
        assert_stays_text(QWEN, &qwen(rest));
    }
    assert_stays_text(QWEN, "<tool_call>\n<function=save_note>\n<parameter=title>\nCut after </function>");
    assert_stays_text(GLM, "Calls go between <tool_call> and </tool_call> tags");
    assert_stays_text(
        MINICPM,
        r#"<function name="save_note"><param name="title"><![CDATA[a</param><param name="body"><![CDATA[b]]></param></function>"#,
    );
    assert_stays_text(
        "<|tool_call>",
        r#"<|tool_call>call:save_note{body:<|"|>a,title:<|"|>, b<|"|>,pages:2}<tool_call|>"#,
    );
    assert_stays_text(
        "List of tools: ",
        "<|tool_call_start|>[save_note('a'), save_note(pages=2)]<|tool_call_end|>",
    );
}

#[test]
fn slips_in_a_json_call_give_the_intended_call() {
    let kites = json!({"title": "kites"});
    let call = r#"{"name": "save_note", "arguments": {"title": "kites"}}"#;
    let nested =
        r#"{"type": "function", "function": {"name": "save_note", "parameters": {"title": "kites"}}}"#;
    let without_brace = format!("<tool_call>\n{}\n</tool_call>", &call[..call.len() - 1]);
    let extra_brace = format!("<tool_call>\n{call}}}\n</tool_call>");
    let doubled_braces = format!("<tool_call>\n{{{call}}}\n</tool_call>");
    let fenced = format!("<tool_call>\n```json\n{call}\n```\n</tool_call>");
    let quoted = r#"<tool_call>{"name": "save_note", "arguments": "{\"title\": \"kites\"}"}</tool_call>"#;
    for reply in [&extra_brace, &doubled_braces, &fenced, quoted] {
        assert_calls(HERMES, reply, std::slice::from_ref(&kites));
    }
    for (sign, reply) in [(HERMES, call), (HERMES, &without_brace), (LLAMA, nested)] {
        assert_calls(sign, reply, std::slice::from_ref(&kites));
    }
    assert_calls(
        HERMES,
        &format!("<tool_call>{call}\n<tool_call>{call}</tool_call>"),
        &[kites.clone(), kites],
    );
}

#[test]
fn json_that_is_no_call_or_would_lose_an_argument_stays_text() {
    let replies = [
        r#"{"name": "Ada", "arguments": {"title": "kites"}}"#,
        r#"{"name": "save_note", "arguments": {"title": "kites"}} is how to call it"#,
        r#"<tool_call>{"name": "save_note", "title": "kites"}</tool_call>"#,
        r#"<tool_call>{"name": "save_note", "arguments": {}, "name": "other"}</tool_call>"#,
        r#"<tool_call>{"name": "save_note", "arguments": {"title": "kites"}}, "pages": 2}}</tool_call>"#,
        r#"<tool_call>{"name": "save_note", "arguments": {"title": "kites"}, "pages": 2}</tool_call>"#,
        r#"<tool_call>{"name": "save_note", "arguments": {"title": "kites"</tool_call>"#,
    ];
    for reply in replies {
        assert_stays_text(HERMES, reply);
    }
    assert_stays_text(
        LLAMA,
        r#"{"name": "save_note", "description": "Saves", "parameters": {"type": "object"}}"#,
    );
}

#[test]
fn a_call_that_is_quoted_as_inline_code_stays_text() {
    let call = r#"<tool_call>{"name": "save_note", "arguments": {}}</tool_call>"#;
    assert_stays_text(HERMES, &format!("I would write `{call}` for that."));
    assert_stays_text(HERMES, &format!("`{call}` saves a note."));
    assert_stays_text(QWEN, "Like `<tool_call><function=save_note></function></tool_call>`.");
    let parsed = parse(&parser(HERMES, ToolChoice::Auto), &format!("Saving `kites`{call}"));
    assert_eq!(parsed.calls.len(), 1);
}

#[test]
fn a_call_that_the_grammar_did_not_check_stays_text() {
    let unchecked = [
        (HERMES, r#"{"name": "save_note", "arguments": {"pages": "many"}}"#),
        ("<|tool_call|>", r#"<tool_call>[{"name": "save_note", "arguments": {"pages": "many"}}]"#),
    ];
    for (sign, reply) in unchecked {
        assert_eq!(parse(&parser(sign, ToolChoice::Required), reply), Parsed::new("", reply));
    }
}

#[test]
fn a_call_in_a_fence_or_a_quotation_stays_text() {
    let hermes = r#"<tool_call>{"name": "save_note", "arguments": {}}</tool_call>"#;
    let quoting = [
        "The syntax looks like this:\n```\nCALL\n```\nI will not run it.",
        "1. ```xml\n   first\n   CALL\n   ```",
        "~~~\n```\nCALL\n~~~",
        "````\n```\ncode\n```\nCALL\n````",
        "I was told to write \"CALL\" but I refuse.",
        "Not 'CALL', (“CALL”) or ``CALL``.",
        "Both of \"CALL\nCALL\" are wrong.",
    ];
    let calling = [
        "```sh\nls\n```\nCALL",
        "```sh\nls\n```CALL",
        "```sh\nls```\nCALL",
        "```ls```\nCALL",
        "A fence starts with ```\nCALL",
        "Saving \"kites\"CALL",
        "Not \"CALL\" but:\nCALL",
    ];
    for (sign, call) in [(HERMES, hermes), (QWEN, &qwen("kites\n</parameter>"))] {
        for reply in quoting {
            assert_stays_text(sign, &reply.replace("CALL", call));
        }
        for reply in calling {
            let parsed = parse(&parser(sign, ToolChoice::Auto), &reply.replace("CALL", call));
            assert_eq!(parsed.calls.len(), 1, "{reply}");
        }
    }
    assert_eq!(parse(&parser(HERMES, ToolChoice::Required), &format!("```\n{hermes}")).calls.len(), 1);
}

#[test]
fn a_call_with_a_repeated_key_stays_text() {
    let call = |arguments: &str| {
        format!(r#"<tool_call>{{"name": "save_note", "arguments": {arguments}}}</tool_call>"#)
    };
    assert_stays_text(HERMES, &call(r#"{"title": "A", "title": "B"}"#));
    assert_stays_text(HERMES, &call(r#"{"body": [{"a": 1, "\u0061": 2}]}"#));
    assert_stays_text(HERMES, &call(r#""{\"pages\": 1, \"pages\": 2}""#));
    assert_stays_text("[ARGS]", r#"[TOOL_CALLS]save_note[ARGS]{"pages": 1, "pages": 2}"#);
    assert_stays_text("List of tools: ", "<|tool_call_start|>[save_note(pages=1, pages=2)]<|tool_call_end|>");

    let distinct = json!({"a": [{"a": 1}, {"a": 2}]});
    assert_calls(HERMES, &call(&distinct.to_string()), &[distinct]);
}
