//! Published templates, from `templates/` and `agents/templates/` in `$WEFTLINE_TEST_DATA`.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use weftline_chat::{ChatRequest, Error, Message, Role, Template, Tool, ToolCall};
use weftline_tokenize::{Markers, Tokenizer};

use crate::families::request;
use crate::prefill::{continuing, reasoning};
use crate::replies::{Parsed, parse};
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

/// The templates in `agents/templates` come without prompts. For each, this is the start of the SHA-256 of the prompts
/// that transformers 5.27 renders for `templates/requests.json`, joined in the order of the requests' names.
const PROMPT_DIGESTS: &[(&str, &str)] = &[
    ("GLM-4.7-Flash", "7ad94f7aebc04315cc70c55d63a0c1cf"),
    ("LFM2.5-8B-A1B", "3eeea0eb477ed2634c77f9c027d0b48d"),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "f4fae35447941b4c51965640ce8c6bc4"),
    ("Qwen3-Coder", "5bf2a45bd6db654dc74180b3907916d8"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "d022cf5ef308fdf487fe25254ada9e7c"),
    ("openai-gpt-oss-120b", "43cf455446f31aee0f3d8e4626995789"),
    ("thinkingmachines-Inkling-2-Small", "ed01a3f74b41984c28b534083603c405"),
];

/// Each request by name, with its prompt unless transformers refuses it.
type Cases = Vec<(String, ChatRequest, Option<String>)>;

/// Runs `check` on every template and fails with all the faults that it returns.
fn for_each_template(check: impl Fn(&Template, &Tokenizer, Cases) -> Vec<String>) {
    let data = weftline_testkit::outside_data("templates");
    let read = |name: &str| fs::read_to_string(data.join(name)).unwrap();
    let requests: BTreeMap<String, Value> = serde_json::from_str(&read("requests.json")).unwrap();
    let expected: BTreeMap<String, BTreeMap<String, Option<String>>> =
        serde_json::from_str(&read("expected.json")).unwrap();
    assert!(!expected.is_empty());

    let tokenizer = tokenizer(MARKERS, false);
    let mut faults = Vec::new();
    for (name, prompts) in expected {
        let request = |case: &str| crate::request_of(&requests[case]).unwrap();
        let cases = prompts.into_iter().map(|(case, prompt)| (case.clone(), request(&case), prompt));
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

/// Every published template by its file name, with or without prompts from transformers.
fn all_templates(tokenizer: &Tokenizer) -> Vec<(String, Template)> {
    let mut templates = Vec::new();
    for folder in ["templates", "agents/templates"] {
        for entry in weftline_testkit::outside_data(folder).read_dir().unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "jinja") {
                let template = Template::new(&fs::read_to_string(&path).unwrap()).unwrap();
                templates
                    .push((path.file_name().unwrap().display().to_string(), template.tokens_of(tokenizer)));
            }
        }
    }
    assert!(!templates.is_empty());
    templates
}

/// A conversation with a message for each letter of `shape`, and the texts that its prompt must hold.
///
/// The letters are `s`ystem, `d`eveloper, `u`ser, `a`ssistant and `t`ool, `c` for two calls with null content,
/// `b` for both text and a call, `r` for reasoning and a call, and `e` and `n` for an empty user and assistant.
fn conversation(shape: &str) -> (Vec<Message>, Vec<String>) {
    let mut texts = Vec::new();
    let mut text = || {
        texts.push(format!("Text{}x", texts.len()));
        texts.last().unwrap().clone()
    };
    let call = |path: String| ToolCall::new("call_7f3a9c21d4e8", "edit", json!({"path": path}).to_string());
    let mut messages = Vec::new();
    for letter in shape.chars() {
        let mut message = match letter {
            's' => Message::system(text()),
            'd' => Message::new(Role::Developer, text()),
            'u' => Message::user(text()),
            'a' => Message::assistant(text()),
            'e' => Message::user(""),
            'n' => Message::assistant(""),
            't' => Message::tool("call_7f3a9c21d4e8", text()),
            'b' => Message::assistant(text()).tool_call(call(text())),
            _ => Message::assistant("").tool_call(call(text())),
        };
        if letter == 'c' {
            message.content = None;
            message.tool_calls.push(call(text()));
        } else if letter == 'r' {
            message.reasoning_content = Some(text());
        }
        messages.push(message);
    }
    (messages, texts)
}

/// Every sequence of one to three turns that OpenAI accepts, as shapes for [`conversation`].
fn short_shapes() -> Vec<String> {
    const TURNS: [&str; 7] = ["s", "u", "a", "e", "n", "ctt", "bt"];
    let mut shapes = Vec::new();
    for first in TURNS {
        shapes.push(first.to_owned());
        for second in TURNS {
            shapes.push(format!("{first}{second}"));
            shapes.extend(TURNS.map(|third| format!("{first}{second}{third}")));
        }
    }
    shapes
}

weftline_testkit::needs_test_data! {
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
    fn prompts_have_the_digests_of_transformers() {
        let read = |folder, name: &str| fs::read_to_string(weftline_testkit::outside_data(folder).join(name)).unwrap();
        let requests: BTreeMap<String, Value> = serde_json::from_str(&read("templates", "requests.json")).unwrap();
        let tokenizer = tokenizer(MARKERS, false);
        for (name, digest) in PROMPT_DIGESTS {
            let template = Template::new(&read("agents/templates", &format!("{name}.jinja"))).unwrap();
            let template = template.tokens_of(&tokenizer).date("2030-03-04").unwrap();
            let mut prompts = String::new();
            for request in requests.values() {
                prompts += template.render(&crate::request_of(request).unwrap()).unwrap().text();
            }
            assert!(format!("{:x}", Sha256::digest(&prompts)).starts_with(digest), "{name}: {prompts}");
        }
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
    fn no_part_of_a_conversation_is_dropped() {
        let mut shapes = short_shapes();
        shapes.extend(["ssuasu", "duadu", "uaau", "ubtau", "ubtbtaubt", "uat", "surt", "uaurt", "sauau"].map(String::from));
        let tokenizer = tokenizer(MARKERS, false);
        let mut faults = Vec::new();
        for (name, template) in all_templates(&tokenizer) {
            // This template cuts the reasoning out of every message, on purpose.
            let cuts_reasoning = name.contains("DeepSeek-R1");
            for shape in shapes.iter().filter(|shape| !(cuts_reasoning && shape.contains('r'))) {
                let (messages, texts) = conversation(shape);
                let mut request = request();
                request.messages = messages;
                match template.turn(&request, None, &tokenizer) {
                    Ok(turn) => {
                        let prompt = turn.prompt.text();
                        let wrong = texts.iter().filter(|text| prompt.matches(text.as_str()).count() != 1);
                        faults.extend(wrong.map(|text| format!("{name}, {shape}: {text} is not there once")));
                        faults.extend(turn.prompt.encode(&tokenizer).err().map(|error| format!("{name}, {shape}: {error}")));
                    }
                    Err(error) => faults.push(format!("{name}, {shape}: {error}")),
                }
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }

    #[test]
    fn a_tool_needs_only_a_name() {
        let tokenizer = tokenizer(MARKERS, false);
        let mut faults = Vec::new();
        for (name, template) in all_templates(&tokenizer) {
            for parameters in [None, Some(json!({})), Some(json!({"type": "object", "properties": {"a": {}, "b": {"type": ["string", "null"]}, "c": true}}))] {
                let mut tool = json!({"type": "function", "function": {"name": "ring_bell"}});
                if let Some(parameters) = parameters {
                    tool["function"]["parameters"] = parameters;
                }
                let request = ChatRequest::new([Message::user("Go")]).tool(Tool::try_from(tool.clone()).unwrap());
                match template.turn(&request, None, &tokenizer) {
                    Ok(turn) => assert!(turn.prompt.text().contains("ring_bell"), "{name}"),
                    Err(error) => faults.push(format!("{name}, {tool}: {error}")),
                }
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }

    #[test]
    fn only_templates_with_no_known_call_format_get_the_fallback() {
        let without_format = ["SmolLM3", "DeepSeek-R1", "gemma-2", "Phi-3.5"];
        let tokenizer = tokenizer(MARKERS, false);
        for (name, template) in all_templates(&tokenizer) {
            let prompt = template.turn(&request(), None, &tokenizer).unwrap().prompt;
            let is_fallback = prompt.text().contains("You can call the functions below");
            assert_eq!(is_fallback, without_format.iter().any(|family| name.contains(family)), "{name}");
        }
    }

    #[test]
    fn every_template_continues_an_answer_or_reasoning() {
        let without_tags = ["Qwen2.5", "Qwen3-Coder", "gemma-2", "Llama", "Phi-3.5", "Mistral-Nemo"];
        let tokenizer = tokenizer(MARKERS, false);
        for (name, template) in all_templates(&tokenizer) {
            let turn = template.turn(&continuing(Message::assistant("It is a")), None, &tokenizer).unwrap();
            let prompt = show(&tokenizer, &turn.prompt.encode(&tokenizer).unwrap());
            assert!(prompt.ends_with("It is a"), "{name}: {prompt}");
            assert_eq!(parse(&turn.parser, " kite"), Parsed::new("", " kite"), "{name}");

            let turn = template.turn(&continuing(reasoning("It may be")), None, &tokenizer).unwrap();
            let prompt = turn.prompt.text();
            let has_tags = !without_tags.iter().any(|family| name.contains(family));
            assert_eq!(turn.parser.is_reasoning(), has_tags, "{name}");
            assert!(if has_tags { prompt.ends_with("It may be") } else { prompt.contains("It may be") }, "{name}: {prompt}");
        }
    }

    /// Every template gets calls in its history, and what it prints for them is read as a reply.
    #[test]
    fn calls_that_templates_render_parse_back() {
        let first = json!({"path": "0042", "line": 7, "force": true, "spans": [{"at": 0.5}, {"at": "end"}]});
        let second = json!({"path": "it's \"Å\" <b> & {c}, 🦉", "text": "\tlet a = 1;\n"});
        let tokenizer = tokenizer(&[], false);
        for (name, template) in all_templates(&tokenizer) {
            let mut request = request().thinking(false);
            request.messages[0] = Message::user("The question");
            let parser = template.turn(&request, None, &tokenizer).unwrap().parser;
            request.add_generation_prompt = false;
            for arguments in [&first, &second] {
                let call = ToolCall::new("abcdefghi", "edit", arguments.to_string());
                let exchange = [Message::assistant("").tool_call(call), Message::tool("abcdefghi", "Done")];
                request.messages.splice(1.., exchange);
                let prompt = template.turn(&request, None, &tokenizer).unwrap().prompt;
                let (before, reply) = prompt.text().split_once("The question").unwrap();
                assert!(before.contains("Edits a file") && reply.contains("Done"), "{name}: {}", prompt.text());
                // Llama's calls count only at the start of a reply.
                let reply = reply.split_once("assistant<|end_header_id|>").map_or(reply, |(_, reply)| reply);
                let expected = [("edit".to_owned(), arguments.clone())];
                assert_eq!(parse(&parser, reply).calls, expected, "{name}: {reply}");
            }
        }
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
}
