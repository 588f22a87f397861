//! From a state and a question to tokens and marks.
//!
//! Marks are noted while the text is put together and never searched for, and only the profile's and the
//! template's own text can make control tokens. So nothing in a state can move a mark or forge a turn.

use std::ops::Range;

use serde::Serialize;
use weftline_chat::{ChatRequest, Message, Template};
use weftline_tokenize::{Markers, Tokenizer};

use crate::profile::{Layout, Rules};
use crate::{Error, Kind, Question, Result, json};

/// Stands for the user's message while the template is rendered.
const MESSAGE: &str = "WeftlineMessageGoesHere";
/// Some templates print the date. Answers and fitted heads must not change from one day to the next.
const DATE: &str = "2025-01-01";

/// Exactly what the model is given for one question. Marks are positions in `ids`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Prompt {
    /// The text.
    pub text: String,
    /// Its tokens, after BOS if the model wants one.
    pub ids: Vec<u32>,
    /// The state's last token.
    pub state: u32,
    /// The profile's decide mark.
    pub decide: u32,
    /// The last token of each option of a choice.
    pub options: Vec<u32>,
}

/// What the chat template puts around a user's message.
#[derive(Clone, Debug, Default)]
pub(crate) struct Frame {
    before: String,
    after: String,
}

impl Frame {
    pub fn new(rules: &Rules, template: &Result<Template>) -> Result<Self> {
        if !rules.chat_template {
            return Ok(Self::default());
        }
        let messages = rules.system.iter().map(Message::system).chain([Message::user(MESSAGE)]);
        let request = ChatRequest::new(messages).thinking(false);
        let rendered = template.clone()?.date(DATE).and_then(|template| template.render(&request));
        let rendered = rendered.map_err(|error| Error::Template(error.to_string()))?;
        let [before, after] = rendered.text().split(MESSAGE).collect::<Vec<_>>()[..] else {
            let problem = "the chat template does not print the user's message once; supply another";
            return Err(Error::Template(problem.into()));
        };
        // A template with no switch for thinking opens a block all the same.
        let close = if after.trim_end().ends_with("<think>") { "\n</think>\n\n" } else { "" };
        Ok(Self { before: before.to_owned(), after: format!("{after}{close}") })
    }

    /// Lays out and tokenizes a prompt. One that is over twice the `context` may be refused, with no exact count.
    pub fn prompt(
        &self,
        layout: &Layout,
        state: &str,
        question: &Question,
        tokenizer: &Tokenizer,
        context: u32,
    ) -> Result<Prompt> {
        let mut draft = Draft::default();
        let mut state_end = 0;
        let mut decide_end = None;
        let mut option_ends = Vec::new();
        draft.trusted(&self.before);
        draft.fill(&layout.prompt, |draft, name| {
            match name {
                "state" => {
                    draft.text += state;
                    state_end = draft.text.len();
                }
                "instructions" => draft.text += json::text(&question.instructions).trim(),
                "count" => draft.text += &question.outcomes.len().to_string(),
                "options" => option_ends = draft.options(layout, question),
                "decide" => decide_end = Some(draft.text.len()),
                _ => return false,
            }
            true
        });
        let decide_end = decide_end.unwrap_or(draft.text.len());
        draft.trusted(&self.after);
        draft.trusted(&layout.reply);

        if tokenizer.surely_exceeds(&draft.text, (context as usize).saturating_mul(2)) {
            return Err(Error::FarTooLong { field: "state".into(), context });
        }
        let encoding = tokenizer.encode_with(&draft.text, Markers::Within(&draft.own));
        let ids = tokenizer.with_bos(encoding.ids);
        // The token that holds the last character before `end`, counted from the back because of BOS.
        let mark = |end: usize| {
            let later = encoding.offsets.len() - encoding.offsets.partition_point(|token| token.start < end);
            ids.len().saturating_sub(later + 1) as u32
        };
        let state = mark(state_end);
        let decide = mark(decide_end);
        let options = option_ends.into_iter().map(mark).collect();
        Ok(Prompt { text: draft.text, ids, state, decide, options })
    }
}

#[derive(Default)]
struct Draft {
    text: String,
    /// The parts that did not come from the request.
    own: Vec<Range<usize>>,
}

impl Draft {
    fn trusted(&mut self, text: &str) {
        let start =
            self.own.pop_if(|last| last.end == self.text.len()).map_or(self.text.len(), |last| last.start);
        self.text += text;
        self.own.push(start..self.text.len());
    }

    /// Appends `pattern`. `place` writes what each `{name}` stands for, or says that it is no placeholder.
    fn fill(&mut self, mut pattern: &str, mut place: impl FnMut(&mut Self, &str) -> bool) {
        while let Some((before, rest)) = pattern.split_once('{') {
            self.trusted(before);
            pattern = match rest.split_once('}') {
                Some((name, after)) if place(self, name) => after,
                _ => {
                    self.trusted("{");
                    rest
                }
            };
        }
        self.trusted(pattern);
    }

    /// Lists the outcomes, and gives where each option of a choice ends.
    fn options(&mut self, layout: &Layout, question: &Question) -> Vec<usize> {
        let mut ends = Vec::new();
        for (label, description) in &question.outcomes {
            let description = json::text(description);
            let description = description.trim();
            let described = layout.described.as_ref().filter(|_| !description.is_empty());
            let Some(pattern) = described.or(layout.option.as_ref()) else { continue };
            self.fill(pattern, |draft, name| {
                draft.text += match name {
                    "label" => label,
                    "description" => description,
                    _ => return false,
                };
                true
            });
            ends.extend((question.kind == Kind::Choice).then_some(self.text.len()));
        }
        ends
    }
}
