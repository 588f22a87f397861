//! Ids to text, a token at a time.

use crate::{TokenKind, Tokenizer};

/// Turns a stream of tokens into text without ever splitting a character.
///
/// The pieces join to the lossy UTF-8 reading of all the tokens' bytes. A first token's leading
/// space is kept, since the stream continues a prompt.
#[derive(Clone, Debug)]
pub struct Decoder {
    tokenizer: Tokenizer,
    shows_control: bool,
    shown: Vec<u32>,
    /// The start of a character whose other bytes have not come yet.
    pending: Vec<u8>,
}

impl Decoder {
    pub(crate) fn new(tokenizer: Tokenizer) -> Self {
        Self { tokenizer, shows_control: false, shown: Vec::new(), pending: Vec::new() }
    }

    /// Whether control tokens appear by name. By default they are hidden; markers always appear.
    #[must_use]
    pub fn show_control(mut self, show: bool) -> Self {
        self.shows_control = show;
        self
    }

    /// Control tokens that appear by name although the others are hidden.
    #[must_use]
    pub fn show_tokens(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.shown = ids.into_iter().collect();
        self
    }

    /// The text that `id` completes, which may be empty.
    pub fn push(&mut self, id: u32) -> String {
        if !self.hides(id) {
            self.pending.extend_from_slice(self.tokenizer.token_bytes(id));
        }
        let complete = self.pending.len() - unfinished_len(&self.pending);
        self.release(complete)
    }

    /// The name of `id`, if it is a control token that this decoder leaves out of the text. Give it to
    /// [`StopMatcher::push_hidden`](crate::StopMatcher::push_hidden).
    pub fn hidden_name(&self, id: u32) -> Option<&str> {
        if self.hides(id) { str::from_utf8(self.tokenizer.token_bytes(id)).ok() } else { None }
    }

    fn hides(&self, id: u32) -> bool {
        !self.shows_control
            && self.tokenizer.token_kind(id) == TokenKind::Control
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
