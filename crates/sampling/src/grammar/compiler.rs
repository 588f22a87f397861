//! Compiles grammars for a vocabulary, through llguidance.

use std::fmt;
use std::sync::Arc;

use llguidance::api::{GrammarInit, GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, Logger, ParserFactory};
use serde_json::{Value, json};

use super::limits::{self, Effort};
use super::matcher::{Matcher, grammar_error};
use crate::{Error, Grammar};

/// The whitespace that JSON may have between tokens. It allows pretty-printing, but stops a model from
/// writing spaces for ever.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,40}";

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

    /// Compiles `grammar` to a matcher at the start of the text. A grammar that cannot be enforced in full is
    /// an error.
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
        limits::check(grammar, effort)?;
        let mut grammars = vec![to_llguidance(grammar)?];
        if let Grammar::Composed(_, parts) = grammar {
            for (index, part) in parts.iter().enumerate() {
                if matches!(part, Grammar::Composed(..)) {
                    return Err(grammar_error("a composed grammar cannot be part of another"));
                }
                grammars
                    .push(GrammarWithLexer { name: Some(format!("part_{index}")), ..to_llguidance(part)? });
            }
        }
        let source = GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None });
        let silent = Logger::new(0, 0);
        let limits = limits::parser_limits(effort);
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
        let mut matcher = Matcher::new(parser, self.mask_words);
        matcher.mask()?;
        Ok(matcher)
    }
}

fn to_llguidance(grammar: &Grammar) -> Result<GrammarWithLexer, Error> {
    Ok(match grammar {
        Grammar::JsonSchema(schema) => {
            let mut schema = match schema {
                Value::Bool(true) => json!({}),
                Value::Object(_) => schema.clone(),
                _ => return Err(grammar_error("a JSON Schema must be an object")),
            };
            super::schema::adapt(&mut schema);
            // These options also replace any in the schema, some of which would make llguidance skip
            // keywords.
            let whitespace_pattern = Some(JSON_WHITESPACE.into());
            JsonCompileOptions { whitespace_pattern, ..Default::default() }.apply_to(&mut schema);
            GrammarWithLexer::from_json_schema(schema)
        }
        Grammar::Regex(pattern) => {
            // The group keeps an empty pattern, or a final backslash, from changing the Lark around it.
            let pattern = llguidance::regex_to_lark(&format!("{pattern}(?:)"), "dw");
            GrammarWithLexer::from_lark(format!("start: /{pattern}/"))
        }
        Grammar::Lark(source) | Grammar::Composed(source, _) => GrammarWithLexer::from_lark(source.clone()),
    })
}

impl fmt::Debug for GrammarCompiler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("GrammarCompiler").finish_non_exhaustive()
    }
}
