//! Holds a reply to a grammar.

#[cfg_attr(not(target_family = "wasm"), path = "threaded.rs")]
#[cfg_attr(target_family = "wasm", path = "inline.rs")]
mod masks;

use weftline_sampling::{GrammarCompiler, TokenBytes};
use weftline_tokenize::TokenKind;

pub(crate) use self::masks::Masks;
use crate::Tokenizer;

/// Indexes a model's tokens; it has `vocabulary` logits, which may be more or fewer.
pub(crate) fn compiler(
    tokenizer: &Tokenizer,
    vocabulary: u32,
) -> Result<GrammarCompiler, weftline_sampling::Error> {
    let spell = |id| match tokenizer.token_kind(id) {
        TokenKind::Text | TokenKind::Unused => TokenBytes::Text(tokenizer.token_bytes(id)),
        _ => TokenBytes::Special(tokenizer.token_bytes(id)),
    };
    let ends: Vec<_> = tokenizer.eos_ids().iter().copied().filter(|&id| id < vocabulary).collect();
    GrammarCompiler::new((0..vocabulary).map(spell), &ends)
}
