//! The model continues the assistant's last message.

use weftline_chat::{ChatRequest, Message, Template, ToolCall, Turn};

use crate::replies::{Parsed, parse};
use crate::{render, show, tokenizer};

const SPECIAL_TOKENS: &[&str] = &["<|end|>", "<think>", "</think>"];

/// A template that prints each message with `filter`, and ends its generation prompt with `opening`.
fn source(filter: &str, opening: &str) -> String {
    "{# <think> #}{% for m in messages %}{{ m.role }}:{{ m.content FILTER }}<|end|>{% endfor %}\
     {% if add_generation_prompt %}assistant:OPENING{% endif %}"
        .replace("FILTER", filter)
        .replace("OPENING", opening)
}

pub fn continuing(last: Message) -> ChatRequest {
    let mut request = ChatRequest::new([Message::user("U"), last]);
    request.continue_final_message = true;
    request
}

pub fn reasoning(text: &str) -> Message {
    let mut message = Message::assistant("");
    message.reasoning_content = Some(text.to_owned());
    message
}

/// The turn that continues `last`, and its prompt with special tokens in `«»`.
fn turn(source: &str, last: Message) -> weftline_chat::Result<(Turn, String)> {
    let tokenizer = tokenizer(SPECIAL_TOKENS, false);
    let turn = Template::new(source)?.turn(&continuing(last), None, &tokenizer)?;
    let prompt = show(&tokenizer, &turn.prompt.encode(&tokenizer)?);
    Ok((turn, prompt))
}

#[test]
fn the_prompt_ends_with_the_text_and_the_reply_is_an_answer() {
    for (filter, expected) in [("", "It is <|end|> a "), ("| trim", "It is <|end|> a")] {
        let source = source(filter, "<think>");
        let last = Message::assistant("It is <|end|> a ");
        let (turn, prompt) = turn(&source, last.clone()).unwrap();
        assert_eq!(prompt, format!("user:U«<|end|>»assistant:{expected}"));
        assert_eq!(render(&source, &continuing(last)).unwrap(), turn.prompt.text());
        assert_eq!(parse(&turn.parser, "\n <think>kite"), Parsed::new("", "\n <think>kite"));
    }
}

#[test]
fn unfinished_reasoning_is_continued() {
    for opening in ["", "<think>\n", "{{ '<think>\n' if enable_thinking else '<think></think>' }}"] {
        for last in [reasoning("So <|end|> is"), Message::assistant("<think>\nSo <|end|> is")] {
            let (turn, prompt) = turn(&source("", opening), last).unwrap();
            assert_eq!(prompt, "user:U«<|end|>»assistant:«<think>»\nSo <|end|> is");
            assert_eq!(parse(&turn.parser, " a tag\n</think>\n\nYes"), Parsed::new(" a tag", "Yes"));
        }
    }
}

#[test]
fn only_an_assistant_s_text_can_be_continued() {
    for last in [Message::user("V"), Message::assistant("A").tool_call(ToolCall::new("1", "f", "{}"))] {
        let error = turn(&source("", ""), last).unwrap_err().to_string();
        assert!(error.contains("needs a last message from the assistant"), "{error}");
    }
}
