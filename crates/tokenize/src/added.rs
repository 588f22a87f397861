//! Tokens that are found in the text as they are written, before any splitting or merging.

use std::collections::HashSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use crate::limits::{MAX_ADDED_BYTES, within};
use crate::spec::Spec;
use crate::{Error, Result};

/// A set of added tokens. The leftmost match wins, then the longest.
pub(crate) struct AddedTokens {
    finder: AhoCorasick,
    /// By pattern index.
    tokens: Vec<AddedToken>,
}

#[derive(Clone, Copy)]
pub(crate) struct AddedToken {
    pub id: u32,
    pub strips_before: bool,
    pub strips_after: bool,
}

impl AddedTokens {
    pub fn new(spec: &Spec, ids: impl Iterator<Item = u32>) -> Result<Self> {
        let spelling = |id: u32| &spec.tokens[id as usize];
        // Of tokens that are spelled alike, only the first could be found.
        let mut seen = HashSet::new();
        let tokens: Vec<_> = ids
            .filter(|&id| seen.insert(spelling(id)))
            .map(|id| AddedToken {
                id,
                strips_before: spec.strip_before.contains(&id),
                strips_after: spec.strip_after.contains(&id),
            })
            .collect();
        within("bytes in added tokens", seen.into_iter().map(String::len).sum(), MAX_ADDED_BYTES)?;
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // The quickest kind to build; searching is a small part of encoding.
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .build(tokens.iter().map(|token| spelling(token.id)))
            .map_err(|error| Error::Damaged(format!("too many added tokens ({error})")))?;
        Ok(Self { finder, tokens })
    }

    /// The tokens that lie wholly inside `span`, which must be within `text`.
    pub fn find<'a>(
        &'a self,
        text: &'a str,
        span: Range<usize>,
    ) -> impl Iterator<Item = (AddedToken, Range<usize>)> + 'a {
        let matches = self.finder.find_iter(Input::new(text).span(span));
        matches.map(|found| (self.tokens[found.pattern()], found.range()))
    }
}
