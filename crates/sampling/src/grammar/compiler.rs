//! Compiles grammars for a vocabulary, through llguidance.

use std::fmt;
use std::sync::Arc;

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, ParserFactory};

use super::assembly::Assembly;
use super::limits::{self, Effort};
use super::matcher::{Matcher, grammar_error};
use super::schema::outline;
use crate::{Error, Grammar};

/// How many levels of a schema its outline keeps.
const OUTLINE_DEPTH: usize = 8;

/// The stack size of the thread that compiles. llguidance follows references by recursion, and this size is
/// enough for the deepest grammar within the limits.
#[cfg(not(target_family = "wasm"))]
const STACK_BYTES: usize = 512 << 20;

/// The bytes that a token adds to a text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TokenBytes<'a> {
    /// An ordinary token with these bytes. A token with no bytes is never allowed.
    Text(&'a [u8]),
    /// A special token with this name. Only a Lark grammar can ask for a special token, by its name or as
    /// `<[ID]>`.
    Special(&'a [u8]),
}

/// Compiles grammars for one vocabulary. Creating a compiler indexes every token, so create one for each
/// model and keep it.
///
/// ```
/// use weftline_sampling::{Grammar, GrammarCompiler, TokenBytes};
///
/// let tokens = [TokenBytes::Text(b"1"), TokenBytes::Text(b"x"), TokenBytes::Special(b"<end>")];
/// let mut matcher = GrammarCompiler::new(tokens, &[2])?.compile(&Grammar::Regex("[0-9]+".into()))?;
/// assert_eq!(*matcher.mask()?, [0b001]);
/// matcher.accept(0)?;
/// assert_eq!(*matcher.mask()?, [0b101]);
/// # Ok::<(), weftline_sampling::Error>(())
/// ```
pub struct GrammarCompiler {
    factory: ParserFactory,
    /// The length of a token mask, in 32-bit words.
    mask_words: usize,
}

impl GrammarCompiler {
    /// Indexes a vocabulary. `tokens` has an entry for each logit. The EOS tokens in `eos_ids` are allowed
    /// wherever the text may end.
    pub fn new<'a>(tokens: impl IntoIterator<Item = TokenBytes<'a>>, eos_ids: &[u32]) -> Result<Self, Error> {
        const SPECIAL_PREFIX: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let trie_bytes = |token| match token {
            // The prefix byte occurs in no UTF-8 text, so a text token that contains it is never allowed.
            TokenBytes::Text(bytes) if bytes.contains(&SPECIAL_PREFIX) => Vec::new(),
            TokenBytes::Text(bytes) => bytes.to_vec(),
            TokenBytes::Special(name) => [&[SPECIAL_PREFIX], name].concat(),
        };
        let mut tokens: Vec<_> = tokens.into_iter().map(trie_bytes).collect();
        let vocabulary = tokens.len() as u32;
        let &eos = eos_ids
            .first()
            .ok_or(Error::Grammar("the model has no EOS token to end the text with".into()))?;
        for &token in eos_ids {
            let bytes = tokens.get_mut(token as usize).ok_or(Error::Token { token, vocabulary })?;
            if bytes.first() != Some(&SPECIAL_PREFIX) {
                bytes.insert(0, SPECIAL_PREFIX);
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary, eos), &tokens).with_eos_tokens(eos_ids);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let factory = ParserFactory::new_simple(&environment).map_err(grammar_error)?;
        Ok(Self { factory, mask_words: tokens.len().div_ceil(32) })
    }

    /// Compiles `grammar` to a matcher at the start of the text. A grammar that can be neither enforced nor
    /// validated in full is an error, unless it is the arguments of a tool that is not strict.
    pub fn compile(&self, grammar: &Grammar) -> Result<Matcher, Error> {
        self.compile_with(grammar, Effort::Full)
    }

    /// Like [`compile`](Self::compile), but gives up early on a grammar that may be slow to compile. A short
    /// source does not make a grammar cheap, so a server can use this to keep costly grammars from delaying
    /// the others.
    ///
    /// After [`Error::GrammarTooCostly`], call `compile`, which returns a matcher or says what is wrong. An
    /// invalid grammar can give that error too, because llguidance does not tell the two cases apart.
    pub fn compile_cheaply(&self, grammar: &Grammar) -> Result<Matcher, Error> {
        self.compile_with(grammar, Effort::Cheap)
    }

    fn compile_with(&self, grammar: &Grammar, effort: Effort) -> Result<Matcher, Error> {
        #[cfg(target_family = "wasm")]
        return self.compile_on_this_thread(grammar, effort);
        #[cfg(not(target_family = "wasm"))]
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
            let compile = || self.compile_on_this_thread(grammar, effort);
            let thread = builder.spawn_scoped(scope, compile).map_err(grammar_error)?;
            thread.join().map_err(|_| grammar_error("the grammar compiler panicked"))?
        })
    }

    fn compile_on_this_thread(&self, grammar: &Grammar, effort: Effort) -> Result<Matcher, Error> {
        match (self.compile_exactly(grammar, effort), grammar) {
            (Err(Error::Grammar(_)), Grammar::Arguments { .. }) => {
                self.compile_exactly(&self.enforceable(grammar, effort)?, effort)
            }
            (Err(Error::Grammar(_)), Grammar::Composed(source, parts)) => {
                let parts = parts.iter().map(|part| self.enforceable(part, effort));
                let parts = parts.collect::<Result<Vec<_>, _>>()?;
                // Schemas that each compile alone may still be too large together.
                let types_only = parts.iter().map(|part| outlined(part, 0)).collect();
                match self.compile_exactly(&Grammar::Composed(source.clone(), parts), effort) {
                    Err(Error::Grammar(_)) => {
                        self.compile_exactly(&Grammar::Composed(source.clone(), types_only), effort)
                    }
                    outcome => outcome,
                }
            }
            (outcome, _) => outcome,
        }
    }

    /// `grammar` if it is not a tool's arguments, or if it compiles alone. Otherwise the result is an error that
    /// names a strict tool, or an outline of the schema of any other tool.
    fn enforceable(&self, grammar: &Grammar, effort: Effort) -> Result<Grammar, Error> {
        let Grammar::Arguments { tool, is_strict, .. } = grammar else { return Ok(grammar.clone()) };
        for candidate in [grammar.clone(), outlined(grammar, OUTLINE_DEPTH)] {
            match self.compile_exactly(&candidate, effort) {
                Ok(_) => return Ok(candidate),
                Err(Error::Grammar(cause)) if *is_strict => {
                    return Err(Error::Grammar(format!("in the strict tool `{tool}`: {cause}")));
                }
                Err(Error::Grammar(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(outlined(grammar, 0))
    }

    fn compile_exactly(&self, grammar: &Grammar, effort: Effort) -> Result<Matcher, Error> {
        let Assembly { grammars, validators, has_gbnf } =
            Assembly::of(grammar, self.factory.tok_env().tok_trie(), effort)?;
        let source = GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None });
        let silent = Logger::new(0, 0);
        let limits = limits::parser_limits(effort, has_gbnf);
        let parser = self.factory.create_parser_from_init_ext(
            source,
            silent,
            InferenceCapabilities::default(),
            limits,
        );
        let mut parser = match parser {
            Ok(parser) => parser,
            Err(_) if effort == Effort::Cheap => return Err(Error::GrammarTooCostly),
            Err(cause) => return Err(grammar_error(cause)),
        };
        if let Some(warning) = parser.grammar_warnings().first() {
            return Err(grammar_error(warning));
        }
        let mut matcher = Matcher::new(parser, self.mask_words, validators);
        matcher.mask()?;
        Ok(matcher)
    }
}

/// `grammar`, with only the outline of its schema if it is the arguments of a tool that is not strict.
fn outlined(grammar: &Grammar, depth: usize) -> Grammar {
    match grammar {
        Grammar::Arguments { tool, schema, is_strict: false } => {
            Grammar::Arguments { tool: tool.clone(), schema: outline(schema, depth), is_strict: false }
        }
        _ => grammar.clone(),
    }
}

impl fmt::Debug for GrammarCompiler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("GrammarCompiler").finish_non_exhaustive()
    }
}
