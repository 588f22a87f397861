//! The log-probabilities of one choice, with one entry for each token of its text.

use std::collections::VecDeque;

use weftline_tokenize::Decoder;

use super::{CompletionRequest, LogProb, TokenLogProbs};
use crate::{Finish, Token, Tokenizer};

/// Holds each token's entry back until the token's text is certain, since a stop string may still remove it.
/// The EOS or stop token that ends the choice is no part of the text, and gets no entry except after an echo.
#[derive(Debug)]
pub(super) struct LogProbQueue {
    tokenizer: Tokenizer,
    stop_token_ids: Vec<u32>,
    ignores_eos: bool,
    follows_echo: bool,
    /// Decodes the choice as the engine does, but holds nothing back for stop strings.
    decoder: Decoder,
    decoded_bytes: usize,
    decoded_characters: usize,
    /// The length of the text that is certain.
    released_bytes: usize,
    held: VecDeque<HeldEntry>,
}

#[derive(Debug)]
struct HeldEntry {
    /// The byte of the choice's text at which the token begins.
    start: usize,
    entry: TokenLogProbs,
}

impl LogProbQueue {
    /// `shown_tokens` are the special tokens that appear in the choice's text by name.
    pub fn new(request: &CompletionRequest, tokenizer: &Tokenizer, shown_tokens: &[u32]) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            stop_token_ids: request.stop_token_ids.clone(),
            ignores_eos: request.ignore_eos,
            follows_echo: false,
            decoder: tokenizer.decoder().show_tokens(shown_tokens.iter().copied()),
            decoded_bytes: 0,
            decoded_characters: 0,
            released_bytes: 0,
            held: VecDeque::new(),
        }
    }

    /// Makes the entries follow those of an echoed `prompt`. The token that ends the choice then has an entry
    /// too, because lm-eval always takes the last entry for a generated token.
    pub fn follow_echo(&mut self, prompt: &str) {
        self.follows_echo = true;
        self.decoded_characters = prompt.chars().count();
    }

    /// Takes the next token, and returns the entries of the tokens that are certain to begin within the text.
    pub fn push(&mut self, token: &Token) -> Vec<TokenLogProbs> {
        if let Some(log_probs) = &token.log_probs
            && (self.follows_echo || !self.ends_choice(token.id))
        {
            let entry = TokenLogProbs {
                sampled: self.log_prob(token.id, log_probs.chosen),
                top: log_probs.top.iter().map(|&(id, value)| self.log_prob(id, value)).collect(),
                text_offset: self.decoded_characters,
                is_scored: true,
            };
            self.held.push_back(HeldEntry { start: self.decoded_bytes, entry });
            let text = self.decoder.push(token.id);
            self.decoded_bytes += text.len();
            self.decoded_characters += text.chars().count();
        }
        self.released_bytes += token.text.len();
        let certain = self.held.partition_point(|held| held.start < self.released_bytes);
        self.held.drain(..certain).map(|held| held.entry).collect()
    }

    /// Returns the remaining entries, unless they are those of a stop string.
    pub fn finish(&mut self, finish: &Finish) -> Vec<TokenLogProbs> {
        if matches!(finish, Finish::Stop(_)) {
            return Vec::new();
        }
        self.held.drain(..).map(|held| held.entry).collect()
    }

    fn log_prob(&self, id: u32, value: f32) -> LogProb {
        LogProb { bytes: self.tokenizer.token_bytes(id).to_vec(), value }
    }

    fn ends_choice(&self, id: u32) -> bool {
        self.stop_token_ids.contains(&id) || (!self.ignores_eos && self.tokenizer.is_eos(id))
    }
}
