//! Holds a reply to a grammar.

use std::sync::Arc;

use weftline_engine::Constraint;
use weftline_sampling::{GrammarCompiler, Matcher, Spelling};
use weftline_tokenize::TokenKind;

use crate::Tokenizer;

/// Indexes a model's tokens; it has `vocabulary` logits, which may be more or fewer.
pub(crate) fn compiler(
    tokenizer: &Tokenizer,
    vocabulary: u32,
) -> Result<GrammarCompiler, weftline_sampling::Error> {
    let spell = |id| match tokenizer.token_kind(id) {
        TokenKind::Text | TokenKind::Unused => Spelling::Text(tokenizer.token_bytes(id)),
        _ => Spelling::Control(tokenizer.token_bytes(id)),
    };
    let ends: Vec<_> = tokenizer.end_ids().iter().copied().filter(|&id| id < vocabulary).collect();
    GrammarCompiler::new((0..vocabulary).map(spell), &ends)
}

pub(crate) struct Masks(pub Matcher);

impl Constraint for Masks {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        self.0.mask().map(Some).map_err(|error| error.to_string())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.accept(token).map_err(|error| error.to_string())
    }
}
