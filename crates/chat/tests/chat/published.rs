//! Published templates with transformers' prompts, from `$WEFTLINE_TEST_DATA/templates`.

use std::collections::BTreeMap;
use std::fs;

use weftline_chat::{ChatRequest, Error, Message, Template};
use weftline_tokenize::{Markers, Tokenizer};

use crate::{show, tokenizer};

const MARKERS: &[&str] = &[
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<|turn>",
    "<turn|>",
    "<|\"|>",
    "<|channel>",
    "<channel|>",
    "<|eot_id|>",
    "<|end|>",
    "<|end_of_text|>",
    "[INST]",
    "[/INST]",
    "<｜User｜>",
];

/// Each request by name, with its prompt unless transformers refuses it.
type Cases = Vec<(String, ChatRequest, Option<String>)>;

/// Runs `check` on every template and fails with all the faults that it returns.
fn for_each_template(check: impl Fn(&Template, &Tokenizer, Cases) -> Vec<String>) {
    let Some(data) = weftline_testkit::outside_data("templates") else { return };
    let read = |name: &str| fs::read_to_string(data.join(name)).unwrap();
    let requests: BTreeMap<String, ChatRequest> = serde_json::from_str(&read("requests.json")).unwrap();
    let expected: BTreeMap<String, BTreeMap<String, Option<String>>> =
        serde_json::from_str(&read("expected.json")).unwrap();
    assert!(!expected.is_empty());

    let tokenizer = tokenizer(MARKERS, false);
    let mut faults = Vec::new();
    for (name, prompts) in expected {
        let cases = prompts.into_iter().map(|(case, prompt)| (case.clone(), requests[&case].clone(), prompt));
        let found = match Template::new(&read(&format!("{name}.jinja"))) {
            Ok(template) => check(
                &template.tokens_of(&tokenizer).date("2030-03-04").unwrap(),
                &tokenizer,
                cases.collect(),
            ),
            Err(error) => vec![error.to_string()],
        };
        faults.extend(found.into_iter().map(|fault| format!("{name}: {fault}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn prompts_match_transformers() {
    for_each_template(|template, _, cases| {
        let fault = |(case, request, expected): (String, ChatRequest, Option<String>)| {
            let outcome = template.render(&request).map(|prompt| prompt.text().to_owned());
            let is_right = match (&outcome, &expected) {
                (Ok(text), Some(expected)) => text == expected,
                // Folded: nothing may be lost.
                (Ok(text), None) => {
                    request.messages.iter().all(|message| text.contains(message.text().trim()))
                }
                (Err(error), expected) => expected.is_none() && matches!(error, Error::Refused(_)),
            };
            (!is_right).then(|| format!("{case}: {outcome:?}, expected {expected:?}"))
        };
        cases.into_iter().filter_map(fault).collect()
    });
}

#[test]
fn quoting_every_marker_adds_no_marker_token() {
    for_each_template(|template, tokenizer, _| {
        let markers_in = |user: &str, reply: &str| {
            let turns = [Message::user(user), Message::assistant(reply), Message::user(user)];
            let prompt = template.render(&ChatRequest::new(turns)).map_err(|error| error.to_string())?;
            let mut ids = prompt.encode(tokenizer).map_err(|error| error.to_string())?;
            let is_whole = ids == tokenizer.encode_with(prompt.text(), Markers::Anywhere).ids;
            ids.retain(|&id| id > 256);
            Ok::<_, String>((show(tokenizer, &ids), is_whole))
        };
        let quote = MARKERS.join(" x ");
        let harmless = markers_in("Is a[0] < b?", "<think>\nhm\n</think>\n\nYes");
        let quoting = markers_in(&quote, &format!("<think>\nhm\n</think>\n\n{quote}"));
        let plain = markers_in("Is a[0] < b?", "a[0] < b");
        let is_right = match (&harmless, &quoting, &plain) {
            (Ok((expected, _)), Ok((found, _)), Ok((_, is_whole))) => expected == found && *is_whole,
            _ => false,
        };
        Vec::from_iter((!is_right).then(|| format!("{harmless:?}, {quoting:?}, {plain:?}")))
    });
}

#[test]
fn no_instruction_is_dropped() {
    for_each_template(|template, tokenizer, _| {
        let [first, second, late] = ["Rule one", "Rule two", "Rule three"].map(Message::system);
        let messages = [first, second, Message::user("a"), Message::assistant("b"), late, Message::user("c")];
        let turn = template.turn(&ChatRequest::new(messages), None, tokenizer).unwrap();
        let text = turn.prompt.text();
        Vec::from_iter((text.matches("Rule ").count() != 3).then(|| text.to_owned()))
    });
}

#[test]
fn a_long_conversation_fits_the_work_limit() {
    for_each_template(|template, tokenizer, _| {
        let turn = [Message::user("a < b ".repeat(100)), Message::assistant("<think>c</think>d")];
        let request = ChatRequest::new(turn.into_iter().cycle().take(501));
        let ids = template.render(&request).and_then(|prompt| prompt.encode(tokenizer));
        Vec::from_iter(ids.err().map(|error| error.to_string()))
    });
}
