//! From one piece of text, in the vocabulary's spelling, to tokens.

use std::borrow::Cow;
use std::collections::HashSet;

use tokenizers::Model;
use tokenizers::models::bpe::{self, BPE};

use crate::sentencepiece::SentencePiece;
use crate::spec::{Merging, Spec, Spelling};
use crate::vocab::{TokenKind, Vocab};
use crate::{Error, Result};

/// Holds only [`TokenKind::Text`] tokens, so no text can merge into a marker.
pub(crate) enum Merger {
    Ranked(Box<BPE>),
    Scored(SentencePiece),
}

impl Merger {
    pub fn new(spec: &Spec, vocab: &Vocab) -> Result<Self> {
        let tokens = (0..).zip(spec.tokens.iter().map(String::as_str));
        let is_text = |&(id, _): &(u32, &str)| vocab.kind(id) == TokenKind::Text;
        let text_tokens = tokens.clone().filter(is_text);
        let (merges, whole_pieces) = match &spec.merging {
            Merging::Scored(scores) => return Ok(Self::Scored(SentencePiece::new(text_tokens, scores))),
            Merging::Ranked { merges, whole_pieces } => (merges, *whole_pieces),
        };

        let mut ids = bpe::Vocab::with_capacity(vocab.len());
        ids.extend(text_tokens.map(|(id, token)| (token.to_owned(), id)));
        let reserved =
            tokens.filter(|entry| !is_text(entry) && !ids.contains_key(entry.1)).map(|(_, token)| token);
        let longest = ids.keys().map(String::len).max().unwrap_or(0);
        let merges = text_merges(merges, reserved.collect(), longest)?;
        let model = BPE::builder()
            .vocab_and_merges(ids, merges)
            .ignore_merges(whole_pieces)
            .byte_fallback(spec.spelling != Spelling::ByteLevel)
            // The library's cache is per thread and outlives the tokenizer.
            .cache_capacity(0)
            .build()
            .map_err(|error| Error::Damaged(format!("a merge does not fit the tokens ({error})")))?;
        Ok(Self::Ranked(Box::new(model)))
    }

    /// Whether `character` is a token by itself. Only asked of byte-level vocabularies.
    pub fn has(&self, character: char) -> bool {
        matches!(self, Self::Ranked(model) if model.token_to_id(&character.to_string()).is_some())
    }

    /// Calls `emit` with each token's id and its start and end in `piece`.
    pub fn merge(&self, piece: &str, mut emit: impl FnMut(u32, usize, usize)) {
        match self {
            Self::Scored(model) => model.merge(piece, emit),
            Self::Ranked(model) => {
                let tokens =
                    model.tokenize(piece).expect("BPE can only fail over an unknown-token, and none is set");
                for token in tokens {
                    emit(token.id, token.offsets.0, token.offsets.1);
                }
            }
        }
    }
}

/// The merges that neither use nor make a reserved token.
fn text_merges(
    merges: &[(Cow<str>, Cow<str>)],
    reserved: HashSet<&str>,
    longest: usize,
) -> Result<bpe::Merges> {
    // Reserved tokens start with few distinct bytes, which spares nearly every merge the hashing.
    let mut leads = [false; 256];
    for lead in reserved.iter().filter_map(|token| token.bytes().next()) {
        leads[usize::from(lead)] = true;
    }
    let suspect = |token: &str| token.bytes().next().is_none_or(|lead| leads[usize::from(lead)]);

    let mut kept = Vec::with_capacity(merges.len());
    for (left, right) in merges {
        if suspect(left) || suspect(right) {
            let joined = format!("{left}{right}");
            if [&**left, &**right, &joined].iter().any(|token| reserved.contains(token)) {
                continue;
            }
        }
        // The library would panic on this one; it reports the other kinds of bad merge itself.
        if left.len() + right.len() > longest {
            return Err(Error::Damaged(format!("merging {left:?} and {right:?} gives no token")));
        }
        kept.push((left.to_string(), right.to_string()));
    }
    Ok(kept)
}
