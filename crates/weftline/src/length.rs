//! Refuses a prompt that is longer than the context, before any costly work is done on the prompt.

use crate::{Error, Model, Result};

/// Refuses a text that is far longer than the context, without tokenizing all of it.
pub(crate) fn check_text(model: &Model, text: &str) -> Result<()> {
    let context = model.engine().max_length();
    if model.tokenizer().surely_exceeds(text, context as usize) {
        return Err(Error::ContextExceeded { tokens: (context as usize).saturating_add(1), context });
    }
    Ok(())
}

/// Refuses more token ids than the context holds.
pub(crate) fn check_ids(model: &Model, ids: &[u32]) -> Result<()> {
    let context = model.engine().max_length();
    if ids.len() > context as usize {
        return Err(Error::ContextExceeded { tokens: ids.len(), context });
    }
    Ok(())
}
