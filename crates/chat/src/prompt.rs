//! A rendered conversation.

use std::sync::Arc;

use serde_json::{Map, Value};
use weftline_tokenize::{Encoding, Markers, Tokenizer};

use crate::jinja::{Globals, Program};
use crate::{Result, provenance};

/// The text that a chat template rendered for a request. It keeps the template and its inputs, so that
/// encoding can tell the template's special tokens from those that a message quotes.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) text: String,
    pub(crate) steps: u64,
    pub(crate) program: Arc<Program>,
    pub(crate) variables: Map<String, Value>,
    pub(crate) globals: Globals,
}

impl Prompt {
    pub(crate) fn render(
        program: &Arc<Program>,
        variables: Map<String, Value>,
        globals: &Globals,
    ) -> Result<Self> {
        let (text, steps) = program.render(&variables, globals)?;
        Ok(Self { text, steps, program: program.clone(), variables, globals: globals.clone() })
    }

    /// The exact text. Tokenizing it directly would let messages forge turns; use
    /// [`encode`](Self::encode).
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The token ids to give the model. Only the template's own text becomes special tokens. There is
    /// exactly one BOS if the template prints it or the tokenizer adds it.
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(tokenizer.with_bos(self.encoding(tokenizer)?.ids))
    }

    /// The tokens of [`text`](Self::text) with their offsets in it, and no BOS added.
    pub fn encoding(&self, tokenizer: &Tokenizer) -> Result<Encoding> {
        let trusted = provenance::trusted_ranges(self, &tokenizer.find_special_tokens(&self.text))?;
        Ok(tokenizer.encode_with(&self.text, Markers::Within(&trusted)))
    }
}
