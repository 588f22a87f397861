//! Profiles: the prompt templates that put each type of question to a model.

use serde::Deserialize;
use weftline_tokenize::without_bom;

use crate::{Error, Kind, Method, Result};

const BUILT_IN: [(&str, &str); 2] = [
    ("default", include_str!("../profiles/default.json")),
    ("alias3", include_str!("../profiles/alias3.json")),
];

const MAX_BYTES: usize = 64 << 10;
/// The size limit of an option's template, which is rendered up to a thousand times.
const MAX_OPTION_BYTES: usize = 1 << 10;
/// How often a template may repeat a placeholder.
const MAX_USES: usize = 4;

/// A set of prompt templates, one for each type of question.
///
/// A profile also places each prompt's [`Mark`](crate::Mark)s and sets its default [`Method`].
#[derive(Clone, Debug, PartialEq)]
pub struct Profile(pub(crate) ProfileConfig);

/// The contents of a profile's JSON file.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ProfileConfig {
    pub name: String,
    /// Whether a prompt is the user's message in the model's template, or else the whole text.
    #[serde(default = "default_true")]
    pub chat_template: bool,
    pub system: Option<String>,
    /// Whether whitespace is trimmed from the ends of the state.
    #[serde(default = "default_true")]
    pub trim: bool,
    /// Whether a label is scored only as written, and only up to the first token that sets it apart.
    #[serde(default)]
    pub first_tokens: bool,
    /// Texts that no option may contain.
    #[serde(default)]
    pub forbidden_in_labels: Vec<String>,
    noul: PromptFormat,
    choice: PromptFormat,
    score: PromptFormat,
    scan: Option<PromptFormat>,
}

/// The prompt template for one type of question.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PromptFormat {
    /// The prompt's template. Its placeholders are `{state}`, `{instructions}`, `{options}`, `{count}`, and
    /// `{decide}`, which stands just after the decide mark.
    pub prompt: String,
    /// The template of one option, with `{label}`. The option's mark is its last token.
    pub option: Option<String>,
    /// The template of an option that also has a `{description}`.
    pub described: Option<String>,
    /// The text that the model's reply is prefilled with.
    #[serde(default)]
    pub reply: String,
    #[serde(default)]
    pub method: Method,
    /// The number of levels that the prompt mentions, if its wording is fixed.
    pub levels: Option<usize>,
}

fn default_true() -> bool {
    true
}

impl Profile {
    /// The names that [`built_in`](Self::built_in) knows.
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    /// The built-in profile called `name`, which is `default` or `alias3`.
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
        let config: ProfileConfig =
            serde_json::from_str(without_bom(text)).map_err(|error| Error::Profile(error.to_string()))?;
        let ProfileConfig { noul, choice, score, .. } = &config;
        for (name, format) in [("noul", noul), ("choice", choice), ("score", score), ("scan", config.scan())]
        {
            format.check(name).map_err(Error::Profile)?;
        }
        let lists_labels = choice.option.as_ref().is_some_and(|option| option.contains("{label}"));
        if choice.prompt.matches("{options}").count() != 1 || !lists_labels {
            let problem = "`choice.prompt` must hold {options} once, and `choice.option` must hold {label}";
            return Err(Error::Profile(problem.into()));
        }
        if config.system.is_some() && !config.chat_template {
            return Err(Error::Profile("`system` needs `chat_template`; write it into each prompt".into()));
        }
        Ok(Self(config))
    }

    /// The profile's name, which fitted heads record.
    pub fn name(&self) -> &str {
        &self.0.name
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::built_in("default").expect("it is built in")
    }
}

impl PromptFormat {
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

impl ProfileConfig {
    pub fn format(&self, kind: Kind) -> &PromptFormat {
        match kind {
            Kind::YesNo => &self.noul,
            Kind::Choice => &self.choice,
            Kind::Score => &self.score,
        }
    }

    pub fn scan(&self) -> &PromptFormat {
        self.scan.as_ref().unwrap_or(&self.noul)
    }
}
