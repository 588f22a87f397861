//! Profiles: how questions are put to a model.

use serde::Deserialize;

use crate::{Error, Kind, Method, Result, json};

const BUILT_IN: [(&str, &str); 2] = [
    ("default", include_str!("../profiles/default.json")),
    ("alias3", include_str!("../profiles/alias3.json")),
];

const MAX_BYTES: usize = 64 << 10;
/// An option's pattern is printed up to a thousand times.
const MAX_OPTION_BYTES: usize = 1 << 10;
/// How often a pattern may repeat a part of the request.
const MAX_USES: usize = 4;

/// The layout of prompts, the places of their marks, and the default method for each type of question.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile(pub(crate) Rules);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rules {
    pub name: String,
    /// Whether a prompt is the user's message in the model's template, or else the whole text.
    #[serde(default = "yes")]
    pub chat_template: bool,
    pub system: Option<String>,
    #[serde(default = "yes")]
    pub trim: bool,
    /// Whether a label is read only as written, and only as far as tells it from the others.
    #[serde(default)]
    pub first_tokens: bool,
    #[serde(default)]
    pub forbidden_in_labels: Vec<String>,
    noul: Layout,
    choice: Layout,
    score: Layout,
    scan: Option<Layout>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Layout {
    /// With `{state}`, `{instructions}`, `{options}`, `{count}`, and `{decide}` just after the decide mark.
    pub prompt: String,
    /// One of the options, with `{label}`. Its mark is its end.
    pub option: Option<String>,
    /// The same, for one that has a `{description}`.
    pub described: Option<String>,
    /// How the model's reply is made to begin.
    #[serde(default)]
    pub reply: String,
    #[serde(default)]
    pub method: Method,
    /// The number of levels that the prompt speaks of, if it is fixed.
    pub levels: Option<usize>,
}

fn yes() -> bool {
    true
}

impl Profile {
    /// The names that [`built_in`](Self::built_in) knows.
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    /// The profile `default` or `alias3`.
    pub fn built_in(name: &str) -> Option<Self> {
        let (_, json) = BUILT_IN.iter().find(|&&(other, _)| other == name)?;
        Some(Self::from_json(json).expect("the built-in profiles are valid"))
    }

    /// Parses and checks a profile's JSON text.
    pub fn from_json(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(Error::Profile(format!(
                "it has {} bytes, over the limit of {MAX_BYTES}",
                text.len()
            )));
        }
        let rules: Rules = serde_json::from_str(json::without_mark(text))
            .map_err(|error| Error::Profile(error.to_string()))?;
        let Rules { noul, choice, score, .. } = &rules;
        for (name, layout) in [("noul", noul), ("choice", choice), ("score", score), ("scan", rules.scan())] {
            layout.check(name).map_err(Error::Profile)?;
        }
        let lists_labels = choice.option.as_ref().is_some_and(|option| option.contains("{label}"));
        if choice.prompt.matches("{options}").count() != 1 || !lists_labels {
            let problem = "`choice.prompt` must hold {options} once, and `choice.option` must hold {label}";
            return Err(Error::Profile(problem.into()));
        }
        if rules.system.is_some() && !rules.chat_template {
            return Err(Error::Profile("`system` needs `chat_template`; write it into each prompt".into()));
        }
        Ok(Self(rules))
    }

    /// The name that fitted heads record.
    pub fn name(&self) -> &str {
        &self.0.name
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::built_in("default").expect("it is built in")
    }
}

impl Layout {
    fn check(&self, name: &str) -> Result<(), String> {
        if self.prompt.matches("{state}").count() != 1 {
            return Err(format!("`{name}.prompt` must hold {{state}} once"));
        }
        let options = self.option.iter().chain(&self.described);
        if options.clone().any(|pattern| pattern.len() > MAX_OPTION_BYTES) {
            return Err(format!("`{name}` has a pattern for options of over {MAX_OPTION_BYTES} bytes"));
        }
        let patterns = options.chain([&self.prompt]);
        let is_overused = |part: &&str| patterns.clone().any(|text| text.matches(part).count() > MAX_USES);
        match ["{instructions}", "{options}", "{label}", "{description}"].into_iter().find(is_overused) {
            Some(part) => Err(format!("`{name}` holds {part} more than {MAX_USES} times")),
            None => Ok(()),
        }
    }
}

impl Rules {
    pub fn layout(&self, kind: Kind) -> &Layout {
        match kind {
            Kind::YesNo => &self.noul,
            Kind::Choice => &self.choice,
            Kind::Score => &self.score,
        }
    }

    pub fn scan(&self) -> &Layout {
        self.scan.as_ref().unwrap_or(&self.noul)
    }
}
