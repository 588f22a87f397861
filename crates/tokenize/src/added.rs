//! Added tokens, which are matched literally in the text before pre-tokenization and BPE.

use std::collections::HashSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input as SearchInput, MatchKind};

use crate::limits::{MAX_ADDED_BYTES, check_limit};
use crate::spec::TokenizerSpec;
use crate::{Error, Result};

/// A set of added tokens. Where matches overlap, the leftmost match wins, and then the longest.
pub(crate) struct AddedTokens {
    finder: AhoCorasick,
    /// The token of each of the finder's patterns.
    tokens: Vec<AddedToken>,
}

#[derive(Clone, Copy)]
pub(crate) struct AddedToken {
    pub id: u32,
    /// Whether the token absorbs the whitespace before it.
    pub lstrip: bool,
    /// Whether the token absorbs the whitespace after it.
    pub rstrip: bool,
}

impl AddedTokens {
    pub fn new(spec: &TokenizerSpec, ids: impl Iterator<Item = u32>) -> Result<Self> {
        let token_text = |id: u32| &spec.tokens[id as usize];
        // If several tokens have the same text, only the first can match.
        let mut seen = HashSet::new();
        let tokens: Vec<_> = ids
            .filter(|&id| seen.insert(token_text(id)))
            .map(|id| AddedToken {
                id,
                lstrip: spec.strip_before.contains(&id),
                rstrip: spec.strip_after.contains(&id),
            })
            .collect();
        check_limit("bytes in added tokens", seen.into_iter().map(String::len).sum(), MAX_ADDED_BYTES)?;
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // This kind of automaton is the quickest to build, and searching is a small part of encoding.
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .build(tokens.iter().map(|token| token_text(token.id)))
            .map_err(|error| Error::Damaged(format!("too many added tokens ({error})")))?;
        Ok(Self { finder, tokens })
    }

    /// The tokens that lie wholly inside `span`, which must be within `text`.
    pub fn find<'a>(
        &'a self,
        text: &'a str,
        span: Range<usize>,
    ) -> impl Iterator<Item = (AddedToken, Range<usize>)> + 'a {
        let matches = self.finder.find_iter(SearchInput::new(text).span(span));
        matches.map(|found| (self.tokens[found.pattern()], found.range()))
    }
}
