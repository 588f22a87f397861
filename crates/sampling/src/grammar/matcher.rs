//! Follows a text through a compiled grammar, and computes the token mask at each step.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::panic_utils::catch_unwind;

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
}

impl Matcher {
    pub(super) fn new(mut parser: TokenParser, mask_words: usize) -> Self {
        parser.start_without_prompt();
        Self { parser, mask_words }
    }

    /// The mask of the tokens that may come next, in the form that [`Sampler::draw`](crate::Sampler::draw)
    /// takes. It is an error if the grammar needs more work for this mask than the limits allow.
    pub fn mask(&mut self) -> Result<Arc<[u32]>, Error> {
        let allowed = match self.parser.stop_reason() {
            StopReason::NoExtension | StopReason::EndOfSentence => {
                Ok(self.parser.token_env.tok_trie().eos_token_set())
            }
            _ => catch_unwind(AssertUnwindSafe(|| self.parser.compute_mask())),
        };
        let allowed = allowed.map_err(|cause| self.failure(cause))?;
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
