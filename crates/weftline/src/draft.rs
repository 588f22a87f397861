//! Finding a draft, and holding its tokens to the model's.

use weftline_engine::{Checkpoint, Draft, ModelError};

use crate::source::Found;
use crate::{Builder, Error, Result, Speculate, Tokenizer};

impl Builder {
    pub(crate) fn find_draft(&mut self) -> Result<Option<Found>> {
        let wanted = self.draft.take().filter(|_| self.options.speculate != Speculate::Off);
        let found = wanted.map(|source| self.finder.find(source)).transpose();
        found.map_err(|error| match error {
            Error::Model(cause) => ModelError::InDraft(Box::new(cause)).into(),
            other => other,
        })
    }
}

/// A small model reads and writes the model's ids, so each must spell the same text in both.
pub(crate) fn check_tokens(draft: Option<&Checkpoint>, tokenizer: &Tokenizer) -> Result<()> {
    let Some(draft) = draft.filter(|&draft| !Draft::Model(draft).is_dspark()) else { return Ok(()) };
    let own = draft.tokenizer().map_err(|cause| ModelError::InDraft(Box::new(cause)))?;
    // Models of one family pad their vocabulary to different sizes, and padding spells nothing.
    let mut ids = 0..own.vocab_size().max(tokenizer.vocab_size()) as u32;
    let Some(id) = ids.find(|&id| own.token_bytes(id) != tokenizer.token_bytes(id)) else {
        return Ok(());
    };
    let [its, models] = [&own, tokenizer].map(|tokenizer| String::from_utf8_lossy(tokenizer.token_bytes(id)));
    Err(ModelError::Draft(format!("in its vocabulary token {id} is {its:?}, and in the model's {models:?}"))
        .into())
}
