//! Bounds on what a file may ask for, each well above any published tokenizer.

use serde::Deserialize;

use crate::spec::{Merging, Spec};
use crate::{Error, Result};

pub(crate) const MAX_TOKENS: usize = 1 << 21;
pub(crate) const MAX_MERGES: usize = 1 << 21;
const MAX_TOKEN_BYTES: usize = 1 << 13;
const MAX_VOCABULARY_BYTES: usize = 32 << 20;
/// Of the tokens that are searched for in text, where each byte costs a state of an automaton.
pub(crate) const MAX_ADDED_BYTES: usize = 4 << 20;
pub(crate) const MAX_APPENDED: usize = 16;
const MAX_SPLITS: usize = 16;
const MAX_PATTERN_BYTES: usize = 1 << 13;

pub(crate) fn within(what: &'static str, count: usize, limit: usize) -> Result<()> {
    if count > limit { Err(Error::Limit { what, count, limit }) } else { Ok(()) }
}

pub(crate) fn check(spec: &Spec) -> Result<()> {
    let lengths = spec.tokens.iter().map(String::len);
    within("tokens", spec.tokens.len(), MAX_TOKENS)?;
    within("bytes in one token", lengths.clone().max().unwrap_or(0), MAX_TOKEN_BYTES)?;
    within("bytes in all tokens", lengths.sum(), MAX_VOCABULARY_BYTES)?;
    if let Merging::Ranked { merges, .. } = &spec.merging {
        let lengths = merges.iter().map(|(left, right)| left.len() + right.len());
        within("merges", merges.len(), MAX_MERGES)?;
        within("bytes in all merges", lengths.sum(), MAX_VOCABULARY_BYTES)?;
    }
    within("patterns", spec.splits.len(), MAX_SPLITS)?;
    within("bytes in all patterns", spec.splits.iter().map(String::len).sum(), MAX_PATTERN_BYTES)
}

/// Parses the JSON of a model's `file`, or says what is wrong with it. A byte order mark is skipped.
///
/// A value takes up to 200 times more room in memory than in the text, so they are counted first.
pub fn parse_json<'a, T: Deserialize<'a>>(file: &str, text: &'a str) -> Result<T, String> {
    let most = match file {
        "tokenizer.json" => 4_000_000,
        "config.json" | "generation_config.json" => 100_000,
        _ => 1_000_000,
    };
    let mut values = 0;
    let mut containers = 0;
    let mut in_string = false;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b',', false) => values += 1,
            (b'[' | b'{', false) => (values, containers) = (values + 1, containers + 1),
            _ => {}
        }
        if values > most || containers > most / 4 {
            return Err(format!("it is over the limit of {most} values, or {} lists and objects", most / 4));
        }
    }
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| error.to_string())
}
