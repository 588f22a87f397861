//! One typed question.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Result;
use crate::error::refuse;
use crate::json::{Fields, join};

const MAX_OPTIONS: usize = 1000;

/// The type of a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// Yes or no. In JSON it is `noul`.
    #[serde(rename = "noul")]
    YesNo,
    /// One of several options.
    Choice,
    /// A level on a scale.
    Score,
}

/// How an answer is read from the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// From the probability of each label as the reply. It needs no training.
    #[default]
    Logits,
    /// From hidden states, by a trained [`Head`](crate::Head).
    Head,
    /// By the head, with the other answer under [`Answer::logits`](crate::Answer::logits).
    Both,
}

/// A question about a state. It is checked when it is asked.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Question {
    pub(crate) kind: Kind,
    pub(crate) instructions: Value,
    /// Each label and its description: `Yes` and `No`, the options, or the levels from `1`.
    pub(crate) outcomes: Vec<(String, Value)>,
    /// How many more descriptions were given than it has outcomes.
    surplus: usize,
    pub(crate) method: Option<Method>,
    pub(crate) head: Option<String>,
    pub(crate) head_cuts: Option<Vec<f64>>,
    pub(crate) logit_cuts: Option<Vec<f64>>,
}

impl Question {
    /// A yes/no question.
    pub fn yes_no(instructions: impl Into<Value>) -> Self {
        Self::new(Kind::YesNo, instructions.into(), yes_and_no(Value::Null, Value::Null))
    }

    /// A choice of one of `options`.
    pub fn choice(instructions: impl Into<Value>, options: impl IntoIterator<Item: Into<String>>) -> Self {
        let outcomes = options.into_iter().map(|option| (option.into(), Value::Null));
        Self::new(Kind::Choice, instructions.into(), outcomes.collect())
    }

    /// A score over 2 to 10 described `levels`, lowest first.
    pub fn score(instructions: impl Into<Value>, levels: impl IntoIterator<Item: Into<Value>>) -> Self {
        let outcomes = (1_u32..).zip(levels).map(|(level, text)| (level.to_string(), text.into()));
        Self::new(Kind::Score, instructions.into(), outcomes.collect())
    }

    fn new(kind: Kind, instructions: Value, outcomes: Vec<(String, Value)>) -> Self {
        Self {
            kind,
            instructions,
            outcomes,
            surplus: 0,
            method: None,
            head: None,
            head_cuts: None,
            logit_cuts: None,
        }
    }

    /// Describes the options in order, or yes and then no.
    pub fn descriptions(mut self, texts: impl IntoIterator<Item: Into<Value>>) -> Self {
        let texts: Vec<Value> = texts.into_iter().map(Into::into).collect();
        self.surplus = texts.len().saturating_sub(self.outcomes.len());
        self.outcomes.iter_mut().zip(texts).for_each(|((_, description), text)| *description = text);
        self
    }

    /// How to read the answer. By default it is the head that the question names or that is named after
    /// it, if there is one, and else what the profile says.
    pub fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    /// The name of a loaded head.
    pub fn head(self, name: impl Into<String>) -> Self {
        Self { head: Some(name.into()), ..self }
    }

    /// The raw values of a head at which a score passes to its next level.
    pub fn head_cuts(self, cuts: impl Into<Vec<f64>>) -> Self {
        Self { head_cuts: Some(cuts.into()), ..self }
    }

    /// The expected levels at which a score by logits passes to its next level.
    pub fn logit_cuts(self, cuts: impl Into<Vec<f64>>) -> Self {
        Self { logit_cuts: Some(cuts.into()), ..self }
    }

    /// Its type.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn labels(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.outcomes.iter().map(|(label, _)| label.as_str())
    }

    pub(crate) fn from_value(value: Value, path: &str) -> Result<Self> {
        const TYPES: &str = "\"noul\", \"choice\" or \"score\"";
        // The type comes first, since an unsupported one may bring fields of its own.
        if let Some(kind) = value.get("type").filter(|&kind| Kind::deserialize(kind).is_err()) {
            return refuse(join(path, "type"), format!("is {kind}, which is not supported; use {TYPES}"));
        }
        let mut fields =
            Fields::new(value, path, &["type", "instructions", "criteria", "method", "head", "cuts"])?;
        let instructions = fields.optional("instructions", "text")?.unwrap_or(Value::Null);
        let mut question = match fields.required("type", TYPES)? {
            Kind::YesNo => {
                let criteria = fields.optional("criteria", "an object")?.unwrap_or(Map::new());
                let path = join(path, "criteria");
                let mut criteria = Fields::new(criteria.into(), &path, &["true", "false"])?;
                let [yes, no] = ["true", "false"].map(|key| criteria.optional(key, "a description"));
                Self::new(
                    Kind::YesNo,
                    instructions,
                    yes_and_no(yes?.unwrap_or_default(), no?.unwrap_or_default()),
                )
            }
            Kind::Choice => {
                let options: Map<_, _> =
                    fields.required("criteria", "an object from each option to its description or null")?;
                Self::new(Kind::Choice, instructions, options.into_iter().collect())
            }
            Kind::Score => {
                let levels: Vec<Value> =
                    fields.required("criteria", "a list of descriptions, lowest first")?;
                Self::score(instructions, levels)
            }
        };
        question.method = fields.optional("method", "\"logits\", \"head\" or \"both\"")?;
        question.head = fields.optional("head", "the name of a loaded head")?;
        if let Some(cuts) = fields.optional("cuts", "an object")? {
            let path = join(path, "cuts");
            let mut cuts = Fields::new(cuts, &path, &["head", "logits"])?;
            question.head_cuts = cuts.optional("head", "a list of numbers")?;
            question.logit_cuts = cuts.optional("logits", "a list of numbers")?;
        }
        Ok(question)
    }

    pub(crate) fn check(&self, path: &str) -> Result<()> {
        let count = self.outcomes.len();
        let criteria = join(path, "criteria");
        match self.kind {
            _ if self.surplus > 0 => {
                let given = count + self.surplus;
                return refuse(criteria, format!("has {given} descriptions for {count} outcomes"));
            }
            Kind::Choice if !(1..=MAX_OPTIONS).contains(&count) => {
                return refuse(criteria, format!("must have 1 to {MAX_OPTIONS} options, not {count}"));
            }
            Kind::Score if !(2..=10).contains(&count) => {
                return refuse(criteria, format!("must have 2 to 10 levels, not {count}"));
            }
            Kind::Score if self.outcomes.iter().any(|(_, description)| description.is_null()) => {
                return refuse(criteria, "has a null level; describe every level");
            }
            _ => {}
        }
        let mut seen = HashSet::new();
        for label in self.labels().map(str::trim) {
            if label.is_empty() {
                return refuse(criteria, "has an empty option; name every option");
            }
            if !seen.insert(label) {
                return refuse(criteria, format!("repeats the option {label:?}"));
            }
        }
        if self.head.is_some() && self.method == Some(Method::Logits) {
            return refuse(
                join(path, "head"),
                "is not used by the method \"logits\"; use \"head\" or \"both\"",
            );
        }
        for (name, cuts) in [("cuts.head", &self.head_cuts), ("cuts.logits", &self.logit_cuts)] {
            let Some(cuts) = cuts else { continue };
            if self.kind != Kind::Score {
                return refuse(join(path, name), "applies only to a score");
            }
            let ascends = cuts.iter().all(|cut| cut.is_finite()) && cuts.is_sorted_by(|a, b| a < b);
            if cuts.len() != count - 1 || !ascends {
                let problem = format!("must be {} finite, ascending numbers for {count} levels", count - 1);
                return refuse(join(path, name), problem);
            }
        }
        Ok(())
    }
}

fn yes_and_no(yes: Value, no: Value) -> Vec<(String, Value)> {
    vec![("Yes".into(), yes), ("No".into(), no)]
}
