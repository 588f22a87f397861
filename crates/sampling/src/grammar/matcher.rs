//! Follows a text through a compiled grammar, and computes the token mask at each step.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::earley::Parser;
use llguidance::panic_utils::catch_unwind;

use super::assembly::CAPTURE_PREFIX;
use super::validation::{MAX_BACKTRACKS, Validator};
use crate::Error;

/// Follows one text through a grammar, a token at a time.
///
/// A clone follows its own text. Clones share the lexer's tables, so a clone is small, and clones on several
/// threads compute their masks one at a time.
#[derive(Clone)]
pub struct Matcher {
    parser: TokenParser,
    /// The length of a mask, in 32-bit words.
    mask_words: usize,
    /// The validators of the relaxed schemas. The parser captures each value under its validator's index.
    validators: Arc<[Validator]>,
    /// How many of the parser's captures have been found valid.
    validated: usize,
    /// How much more backtracking the validators may do.
    backtracks_left: usize,
}

impl Matcher {
    pub(super) fn new(mut parser: TokenParser, mask_words: usize, validators: Vec<Validator>) -> Self {
        parser.start_without_prompt();
        Self {
            parser,
            mask_words,
            validators: validators.into(),
            validated: 0,
            backtracks_left: MAX_BACKTRACKS,
        }
    }

    /// The mask of the tokens that may come next, in the form that [`Sampler::draw`](crate::Sampler::draw)
    /// takes. It is an error if the grammar needs more work for this mask than the limits allow, or if the text
    /// holds a whole JSON value that breaks its schema.
    pub fn mask(&mut self) -> Result<Arc<[u32]>, Error> {
        self.backtracks_left = self.validate(&self.parser.parser)?;
        self.validated = self.parser.parser.captures().len();
        let allowed = match self.parser.stop_reason() {
            StopReason::NoExtension | StopReason::EndOfSentence => {
                Ok(self.parser.token_env.tok_trie().eos_token_set())
            }
            _ => catch_unwind(AssertUnwindSafe(|| self.parser.compute_mask())),
        };
        let mut allowed = allowed.map_err(|cause| self.failure(cause))?;

        // A number is whole only when the text ends, so the text may end only where the number is valid.
        let vocabulary = self.parser.token_env.tok_trie();
        if self.validates_values() && allowed.is_allowed(vocabulary.eos_token()) {
            let mut ended = self.parser.parser.clone();
            ended.scan_eos();
            if let Err(error) = self.validate(&ended) {
                allowed.sub(&vocabulary.eos_token_set());
                if allowed.is_zero() {
                    return Err(error);
                }
            }
        }
        Ok(allowed.as_slice()[..self.mask_words].into())
    }

    /// Adds a token that the mask allowed, other than an EOS token.
    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.parser.consume_token(token)?;
            self.parser.check_stop()
        }));
        outcome.map(drop).map_err(|cause| self.failure(cause))
    }

    /// Whether the masks enforce a schema only in part, so that its values are validated once they are whole.
    pub fn validates_values(&self) -> bool {
        !self.validators.is_empty()
    }

    /// Adds `tokens` up to any EOS token, and validates the whole values in them. The text may be unfinished.
    pub fn validate_tokens(mut self, tokens: &[u32]) -> Result<(), Error> {
        let eos_tokens = self.parser.token_env.tok_trie().eos_token_set();
        for &token in tokens.iter().take_while(|&&token| !eos_tokens.is_allowed(token)) {
            self.accept(token)?;
        }
        self.validate(&self.parser.parser).map(drop)
    }

    /// Validates the values that `parser` has captured since the last mask, and returns the backtracking left.
    fn validate(&self, parser: &Parser) -> Result<usize, Error> {
        let mut backtracks_left = self.backtracks_left;
        // A Lark grammar may have captures of its own, under other names.
        for (name, text) in &parser.captures()[self.validated..] {
            let index = name.strip_prefix(CAPTURE_PREFIX).and_then(|index| index.parse::<usize>().ok());
            if let Some(validator) = index.and_then(|index| self.validators.get(index)) {
                validator.validate(text, &mut backtracks_left)?;
            }
        }
        Ok(backtracks_left)
    }

    fn failure(&self, cause: impl fmt::Display) -> Error {
        match self.parser.stop_reason() {
            StopReason::NoExtensionBias => {
                grammar_error("no token can continue it; look for a rule that never ends")
            }
            StopReason::ParserTooComplex | StopReason::LexerTooComplex => grammar_error(format_args!(
                "it exceeds the limit on the work for one token; make it unambiguous, or simplify it ({cause})"
            )),
            _ => grammar_error(cause),
        }
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Matcher").finish_non_exhaustive()
    }
}

/// Makes an error whose message is one line. llguidance's messages quote the source over several lines.
pub(super) fn grammar_error(error: impl fmt::Display) -> Error {
    Error::Grammar(error.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
}
