//! Incremental detokenization: token ids to text, one token at a time.

use crate::{TokenKind, Tokenizer};

/// Turns a stream of tokens into text without ever splitting a character.
///
/// The returned pieces, when joined, equal the lossy UTF-8 decoding of all the tokens' bytes. The leading
/// space of the first token is kept, because the stream continues a prompt.
#[derive(Clone, Debug)]
pub struct Decoder {
    tokenizer: Tokenizer,
    shows_special: bool,
    /// The special tokens that appear even if `shows_special` is false.
    shown: Vec<u32>,
    /// The start of a character whose other bytes have not come yet.
    pending: Vec<u8>,
}

impl Decoder {
    pub(crate) fn new(tokenizer: Tokenizer) -> Self {
        Self { tokenizer, shows_special: false, shown: Vec::new(), pending: Vec::new() }
    }

    /// Sets whether [`TokenKind::HiddenSpecial`] tokens appear in the text, by name. By default they do not.
    /// [`TokenKind::VisibleSpecial`] tokens always appear.
    #[must_use]
    pub fn show_special(mut self, show: bool) -> Self {
        self.shows_special = show;
        self
    }

    /// Makes these special tokens appear by name, even while the other special tokens are hidden.
    #[must_use]
    pub fn show_tokens(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.shown = ids.into_iter().collect();
        self
    }

    /// Decodes the next token, and returns the text that it completes, which may be empty.
    pub fn push(&mut self, id: u32) -> String {
        if !self.hides(id) {
            self.pending.extend_from_slice(self.tokenizer.token_bytes(id));
        }
        let complete = self.pending.len() - unfinished_len(&self.pending);
        self.release(complete)
    }

    /// The name of `id`, if `id` is a special token that this decoder leaves out of the text. Pass the name
    /// to [`StopMatcher::push_hidden`](crate::StopMatcher::push_hidden).
    pub fn hidden_name(&self, id: u32) -> Option<&str> {
        if self.hides(id) { str::from_utf8(self.tokenizer.token_bytes(id)).ok() } else { None }
    }

    fn hides(&self, id: u32) -> bool {
        !self.shows_special
            && self.tokenizer.token_kind(id) == TokenKind::HiddenSpecial
            && !self.shown.contains(&id)
    }

    /// Ends the stream. An unfinished character becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        self.release(self.pending.len())
    }

    fn release(&mut self, len: usize) -> String {
        String::from_utf8_lossy(self.pending.drain(..len).as_slice()).into_owned()
    }
}

/// How many bytes at the end could still become a character.
fn unfinished_len(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}
