//! A model's tokenizer and chat template.

use std::sync::Arc;

use weftline_engine::Checkpoint;

use crate::{Result, Template, Tokenizer};

pub(crate) struct Text {
    pub tokenizer: Tokenizer,
    /// A model whose own template is missing or broken can still continue plain text.
    template: Result<Template, Arc<weftline_chat::Error>>,
}

impl Text {
    /// `template` takes the place of the model's own. A `draft` must have the same tokens.
    pub fn read(checkpoint: &Checkpoint, draft: Option<&Checkpoint>, template: Option<&str>) -> Result<Self> {
        let tokenizer = checkpoint.tokenizer()?;
        crate::draft::check_tokens(draft, &tokenizer)?;
        let template = match template {
            Some(source) => Ok(Template::new(source)?),
            None => Template::from_gguf(checkpoint.metadata()),
        };
        let template = template.map(|template| template.tokens_of(&tokenizer)).map_err(Arc::new);
        Ok(Self { tokenizer, template })
    }

    pub fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(|error| error.clone().into())
    }
}
