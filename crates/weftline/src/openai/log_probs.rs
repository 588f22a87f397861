//! The log-probabilities of one reply: one entry for each token of its text.

use std::collections::VecDeque;

use weftline_chat::openai::{Request, TokenLogProbs};
use weftline_tokenize::Decoder;

use crate::{Finish, Token, Tokenizer};

/// Holds each token's entry back until the token's text is certain, since a stop string may still remove it.
/// The token that ends the reply is no part of the text, and gets no entry.
#[derive(Debug)]
pub(super) struct LogProbQueue {
    tokenizer: Tokenizer,
    stop_token_ids: Vec<u32>,
    ignores_eos: bool,
    /// Decodes the reply as the engine does, but holds nothing back for stop strings.
    decoder: Decoder,
    decoded_bytes: usize,
    decoded_characters: usize,
    /// The length of the text that is certain.
    released_bytes: usize,
    /// Each entry comes with the byte at which its token begins.
    held: VecDeque<(usize, TokenLogProbs)>,
}

impl LogProbQueue {
    /// `shown` are the special tokens that appear in the reply's text by name.
    pub fn new(request: &Request, tokenizer: &Tokenizer, shown: &[u32]) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            stop_token_ids: request.stop_token_ids.clone(),
            ignores_eos: request.ignore_eos,
            decoder: tokenizer.decoder().show_tokens(shown.iter().copied()),
            decoded_bytes: 0,
            decoded_characters: 0,
            released_bytes: 0,
            held: VecDeque::new(),
        }
    }

    /// Takes the next token, and gives the entries of the tokens that are certain to begin within the text.
    pub fn push(&mut self, token: &Token) -> Vec<TokenLogProbs> {
        if let Some(log_probs) = &token.log_probs
            && !self.ends_reply(token.id)
        {
            let spell = |(id, log_prob): (u32, f32)| (self.tokenizer.token_bytes(id).to_vec(), log_prob);
            let entry = TokenLogProbs {
                chosen: spell((token.id, log_probs.chosen)),
                top: log_probs.top.iter().copied().map(spell).collect(),
                text_offset: self.decoded_characters,
            };
            self.held.push_back((self.decoded_bytes, entry));
            let text = self.decoder.push(token.id);
            self.decoded_bytes += text.len();
            self.decoded_characters += text.chars().count();
        }
        self.released_bytes += token.text.len();
        let certain = self.held.partition_point(|(start, _)| *start < self.released_bytes);
        self.held.drain(..certain).map(|(_, entry)| entry).collect()
    }

    /// Gives the remaining entries, unless they are those of a stop string.
    pub fn finish(&mut self, finish: &Finish) -> Vec<TokenLogProbs> {
        if matches!(finish, Finish::Stop(_)) {
            return Vec::new();
        }
        self.held.drain(..).map(|(_, entry)| entry).collect()
    }

    fn ends_reply(&self, id: u32) -> bool {
        self.stop_token_ids.contains(&id) || (!self.ignores_eos && self.tokenizer.is_end(id))
    }
}
