//! Finds the draft model for speculative decoding, and checks that it suits its target model.

use weftline_engine::{Checkpoint, Draft, ModelError};

use crate::source::FoundModel;
use crate::{Builder, Error, Result, Speculate, Tokenizer};

impl Builder {
    /// Finds the draft model, unless there is none or speculation is off.
    pub(crate) fn find_draft(&mut self) -> Result<Option<FoundModel>> {
        let Some(source) = self.draft.take() else { return Ok(None) };
        if self.options.speculate == Speculate::Off {
            return Ok(None);
        }
        match self.finder.find(source) {
            Ok(draft) => Ok(Some(draft)),
            Err(Error::Model(cause)) => Err(ModelError::InDraft(Box::new(cause)).into()),
            Err(error) => Err(error),
        }
    }
}

/// A draft model needs the same tokenizer as its target, because the two exchange token ids.
/// A DSpark draft is exempt, since it uses its target's tokenizer.
pub(crate) fn check_tokenizer(draft: Option<&Checkpoint>, target_tokenizer: &Tokenizer) -> Result<()> {
    let Some(draft) = draft else { return Ok(()) };
    if Draft::Model(draft).is_dspark() {
        return Ok(());
    }
    let draft_tokenizer = draft.tokenizer().map_err(|cause| ModelError::InDraft(Box::new(cause)))?;
    // Models of one family pad their vocabularies to different sizes. A padding token has no bytes.
    let vocab_size = draft_tokenizer.vocab_size().max(target_tokenizer.vocab_size());
    for id in 0..vocab_size as u32 {
        let draft_bytes = draft_tokenizer.token_bytes(id);
        let target_bytes = target_tokenizer.token_bytes(id);
        if draft_bytes != target_bytes {
            let in_draft = String::from_utf8_lossy(draft_bytes);
            let in_target = String::from_utf8_lossy(target_bytes);
            let cause =
                format!("in its vocabulary token {id} is {in_draft:?}, and in the model's {in_target:?}");
            return Err(ModelError::Draft(cause).into());
        }
    }
    Ok(())
}
