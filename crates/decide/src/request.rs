//! A state and its questions.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::error::refuse;
use crate::json::{self, Fields, from_json, join};
use crate::{Clip, Named, Question, Result};

const MAX_QUESTIONS: usize = 1000;
const BY_ID: &str = "an object from each question's id to the question";

/// Questions by their ids.
pub type Questions = Named<Question>;

/// Questions about one text, the *state*.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Request {
    /// The text. Markers and control tokens written in it stay plain text.
    pub state: String,
    /// What to ask.
    pub questions: Questions,
    /// How to cut the state first. Without this, one that is too long is refused.
    pub clip: Option<Clip>,
    /// The model that the client named. It chooses nothing here.
    pub model: Option<String>,
}

impl Request {
    /// A request with no questions yet. A state that is not a string becomes JSON text.
    pub fn new(state: impl Into<Value>) -> Self {
        Self { state: json::text(&state.into()), questions: Named(Vec::new()), clip: None, model: None }
    }

    /// Adds a question.
    pub fn question(mut self, id: impl Into<String>, question: Question) -> Self {
        self.questions.0.push((id.into(), question));
        self
    }

    /// Adds all of `questions`.
    pub fn questions(mut self, questions: &Questions) -> Self {
        self.questions.0.extend_from_slice(&questions.0);
        self
    }

    /// Cuts a long state, keeping its beginning and end.
    pub fn clip(self, clip: impl Into<Option<Clip>>) -> Self {
        Self { clip: clip.into(), ..self }
    }

    /// Checks parsed JSON.
    pub fn from_value(value: Value) -> Result<Self> {
        let mut fields = Fields::new(value, "", &["state", "questions", "clip", "model"])?;
        let state = json::text(&fields.required("state", "the text to ask about")?);
        let questions = Questions::from_map(fields.required("questions", BY_ID)?)?;
        let clip = match fields.optional::<Value>("clip", "true or a number")? {
            None | Some(Value::Bool(false)) => None,
            Some(Value::Bool(true)) => Some(Clip::ToContext),
            Some(tokens) => match tokens.as_u64().filter(|&tokens| tokens > 0) {
                Some(tokens) => Some(Clip::Tokens(tokens.try_into().unwrap_or(usize::MAX))),
                None => return refuse("clip", "must be true, or a number of tokens above 0"),
            },
        };
        Ok(Self { state, questions, clip, model: fields.optional("model", "a string")? })
    }
}

from_json!(Request);

impl Questions {
    /// Checks parsed JSON: an object of questions by id, bare or as the `questions` of a request.
    pub fn from_value(value: Value) -> Result<Self> {
        let is_wrapped = value.get("questions").is_some_and(|inner| !inner["type"].is_string());
        match value {
            Value::Object(map) if !is_wrapped => Self::from_map(map),
            Value::Object(_) => {
                let mut fields = Fields::new(value, "", &["state", "questions", "model"])?;
                Self::from_map(fields.required("questions", BY_ID)?)
            }
            _ => refuse("questions", format!("must be {BY_ID}")),
        }
    }

    fn from_map(map: Map<String, Value>) -> Result<Self> {
        let read = |(id, value): (String, Value)| Ok((id.clone(), Question::from_value(value, &path(&id))?));
        let questions: Self = map.into_iter().map(read).collect::<Result<_>>()?;
        questions.check().map(|()| questions)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let count = self.0.len();
        let mut ids = HashSet::new();
        if !(1..=MAX_QUESTIONS).contains(&count) {
            return refuse("questions", format!("must hold 1 to {MAX_QUESTIONS} questions, not {count}"));
        }
        self.iter().try_for_each(|(id, question)| match ids.insert(id) {
            true => question.check(&path(id)),
            false => refuse(path(id), "is repeated; give each question its own id"),
        })
    }
}

from_json!(Questions);

/// Where a question lies in a request.
pub(crate) fn path(id: &str) -> String {
    join("questions", id)
}
