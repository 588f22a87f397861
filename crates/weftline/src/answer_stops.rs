//! Stop strings that end a chat model's answer, and have no effect inside its reasoning.
//!
//! The engine knows nothing of reasoning. So where a reply may reason, its stop strings are matched here, and a
//! match cancels the request in the engine.

use std::collections::VecDeque;

use weftline_chat::ReplyParser;
use weftline_tokenize::StopMatcher;

use crate::{Event, Finish, Reply, Token, Tokenizer};

/// Rewrites a reply's events as if the engine had matched stop strings outside the reasoning only.
#[derive(Debug)]
pub(crate) struct AnswerStops {
    matcher: StopMatcher,
    /// Tracks whether the reply is inside its reasoning. It is given text only while reasoning is still possible.
    parser: ReplyParser,
    /// Whether the latest text is reasoning, or the newlines that separate the reasoning from the answer.
    is_before_answer: bool,
    /// The number of tokens up to and including the one that completed a stop string.
    token_count: u32,
    received_bytes: usize,
    released_bytes: usize,
    /// The latest token, while text is held back. If the reply ends there, the held text is added to this token.
    withheld: Option<Token>,
    ready: VecDeque<Event>,
}

impl AnswerStops {
    /// Divides `stops` into those for the engine and those to match here. A stop string that holds a special
    /// token concerns the structure of the reply, so it goes to the engine and applies everywhere.
    pub fn split(
        stops: Vec<String>,
        parser: &ReplyParser,
        tokenizer: &Tokenizer,
    ) -> (Vec<String>, Option<Self>) {
        let applies_everywhere =
            |stop: &String| !parser.may_reason() || !tokenizer.find_special_tokens(stop).is_empty();
        let (everywhere, in_answer): (Vec<String>, Vec<String>) =
            stops.into_iter().partition(applies_everywhere);
        if in_answer.is_empty() {
            return (everywhere, None);
        }
        let answer_stops = Self {
            matcher: StopMatcher::new(in_answer),
            parser: parser.clone(),
            is_before_answer: false,
            token_count: 0,
            received_bytes: 0,
            released_bytes: 0,
            withheld: None,
            ready: VecDeque::new(),
        };
        (everywhere, Some(answer_stops))
    }

    /// Whether a stop string has ended the text, so that the request should be cancelled.
    pub fn has_matched(&self) -> bool {
        self.matcher.matched().is_some()
    }

    /// Takes the engine's next event.
    pub fn push(&mut self, event: Event) {
        match event {
            // The engine goes on for a step or more after the match.
            Event::Token(_) if self.has_matched() => {}
            Event::Token(token) => self.push_token(token),
            Event::Done(reply) => self.finish(reply),
            other => self.ready.push_back(other),
        }
    }

    /// The next event for the reader, if one is ready.
    pub fn pop(&mut self) -> Option<Event> {
        self.ready.pop_front()
    }

    fn push_token(&mut self, mut token: Token) {
        self.ready.extend(self.withheld.take().map(Event::Token));
        self.token_count += 1;
        self.received_bytes += token.text.len();
        token.text = self.release(&token.text);
        self.released_bytes += token.text.len();
        if self.released_bytes < self.received_bytes {
            self.withheld = Some(token);
        } else {
            self.ready.push_back(Event::Token(token));
        }
    }

    /// Takes more text, and returns what is safe to show. Reasoning may begin or end within `text`.
    fn release(&mut self, text: &str) -> String {
        let mut released = String::new();
        for character in text.split_inclusive(|_| true) {
            if self.has_matched() {
                break;
            }
            self.is_before_answer =
                self.parser.is_reasoning() || (self.is_before_answer && character == "\n");
            if self.is_before_answer {
                released += &self.matcher.finish();
                released += character;
            } else {
                released += &self.matcher.push(character);
            }
            if self.parser.may_reason() {
                self.parser.push(character);
            }
        }
        released
    }

    fn finish(&mut self, mut reply: Reply) {
        if let Some(mut token) = self.withheld.take() {
            token.text += &self.matcher.finish();
            self.ready.push_back(Event::Token(token));
        }
        if let Some(stop) = self.matcher.matched() {
            reply.text.truncate(self.released_bytes);
            reply.ids.truncate(self.token_count as usize);
            reply.usage.generated_tokens = self.token_count;
            reply.finish = Finish::Stop(stop.to_owned());
        }
        self.ready.push_back(Event::Done(reply));
    }
}
