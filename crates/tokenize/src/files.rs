//! The files of a Hugging Face checkpoint that describe its tokenizer.

use serde::Deserialize;
use serde_json::Value;
use weftline_gguf::Metadata;

use crate::{Error, Result, Tokenizer, from_json, parse_json, to_gguf};

/// The contents of a Hugging Face checkpoint's tokenizer files. Supply every file that the checkpoint has.
#[derive(Clone, Copy, Debug)]
pub struct TokenizerFiles<'a> {
    pub(crate) tokenizer: &'a str,
    tokenizer_config: Option<&'a str>,
    generation_config: Option<&'a str>,
    model_config: Option<&'a str>,
}

/// The parsed configuration files. A missing file is null.
pub(crate) struct Configs {
    pub tokenizer: Value,
    pub generation: Value,
    pub model: Value,
}

impl<'a> TokenizerFiles<'a> {
    /// Starts from the text of `tokenizer.json`.
    pub fn new(tokenizer_json: &'a str) -> Self {
        Self {
            tokenizer: tokenizer_json,
            tokenizer_config: None,
            generation_config: None,
            model_config: None,
        }
    }

    /// Supplies `tokenizer_config.json`, which names BOS and EOS and says whether they are added.
    #[must_use]
    pub fn tokenizer_config(mut self, text: impl Into<Option<&'a str>>) -> Self {
        self.tokenizer_config = text.into();
        self
    }

    /// Supplies `generation_config.json`, which lists further EOS ids and the suppressed ids.
    #[must_use]
    pub fn generation_config(mut self, text: impl Into<Option<&'a str>>) -> Self {
        self.generation_config = text.into();
        self
    }

    /// Supplies `config.json`, whose BOS and EOS ids apply if the other files name none.
    #[must_use]
    pub fn model_config(mut self, text: impl Into<Option<&'a str>>) -> Self {
        self.model_config = text.into();
        self
    }

    /// Adds this tokenizer's `tokenizer.ggml.*` keys to `metadata`, padding the vocabulary with
    /// unused tokens to the model's `vocab_size`.
    pub fn write_gguf(&self, vocab_size: usize, metadata: &mut Metadata) -> Result<()> {
        to_gguf::write(from_json::read(self)?, vocab_size, metadata)?;
        // Reading the keys back reports a bad tokenizer during conversion, instead of when the file is
        // opened.
        Tokenizer::from_gguf(metadata).map(drop)
    }

    pub(crate) fn configs(&self) -> Result<Configs> {
        let optional = |file, text: Option<&str>| text.map_or(Ok(Value::Null), |text| parse(file, text));
        Ok(Configs {
            tokenizer: optional("tokenizer_config.json", self.tokenizer_config)?,
            generation: optional("generation_config.json", self.generation_config)?,
            model: optional("config.json", self.model_config)?,
        })
    }
}

impl Configs {
    /// The token that `tokenizer_config.json` names under `key`, as a string or an object.
    pub fn token_name(&self, key: &str) -> Option<&str> {
        let token = &self.tokenizer[key];
        token.as_str().or(token["content"].as_str())
    }

    /// The id or ids under `key` in `generation_config.json`, or else in `config.json`.
    pub fn ids(&self, key: &str) -> Vec<u32> {
        let places = [&self.generation[key], &self.model[key], &self.model["text_config"][key]];
        let ids = match places.into_iter().find(|value| !value.is_null()) {
            Some(Value::Array(ids)) => ids.as_slice(),
            Some(id) => std::slice::from_ref(id),
            None => &[],
        };
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(file: &'static str, text: &'a str) -> Result<T> {
    parse_json(file, text).map_err(|reason| Error::Json { file, reason })
}
