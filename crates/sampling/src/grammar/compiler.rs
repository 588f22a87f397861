//! Compiles grammars for a vocabulary, through llguidance.

use std::fmt;
use std::sync::Arc;

use llguidance::api::{GrammarInit, GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{JsonCompileOptions, Logger, ParserFactory};
use serde_json::{Value, json};

use super::limits;
use super::matcher::{Matcher, fault};
use crate::{Error, Grammar};

/// Room for pretty-printing, but not for a model that would write spaces for ever.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,40}";

/// llguidance follows references by recursion. This is enough for the deepest grammar within the limits.
#[cfg(not(target_family = "wasm"))]
const STACK_BYTES: usize = 512 << 20;

/// What a token adds to a text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TokenBytes<'a> {
    /// These bytes. A token with none is never allowed.
    Text(&'a [u8]),
    /// A control token with this name. Only Lark can ask for it, by name or as `<[ID]>`.
    Special(&'a [u8]),
}

/// Compiles grammars for one vocabulary. It indexes every token, so make one per model and keep it.
///
/// ```
/// use weftline_sampling::{Grammar, GrammarCompiler, Spelling};
///
/// let tokens = [Spelling::Text(b"1"), Spelling::Text(b"x"), Spelling::Control(b"<end>")];
/// let mut matcher = GrammarCompiler::new(tokens, &[2])?.compile(&Grammar::Regex("[0-9]+".into()))?;
/// assert_eq!(*matcher.mask()?, [0b001]);
/// matcher.accept(0)?;
/// assert_eq!(*matcher.mask()?, [0b101]);
/// # Ok::<(), weftline_sampling::Error>(())
/// ```
pub struct GrammarCompiler {
    factory: ParserFactory,
    words: usize,
}

impl GrammarCompiler {
    /// `tokens` has an entry for each logit. `ends` are allowed wherever the text may end.
    pub fn new<'a>(tokens: impl IntoIterator<Item = TokenBytes<'a>>, ends: &[u32]) -> Result<Self, Error> {
        const CONTROL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let spell = |token| match token {
            // That byte is in no UTF-8 text.
            TokenBytes::Text(bytes) if bytes.contains(&CONTROL) => Vec::new(),
            TokenBytes::Text(bytes) => bytes.to_vec(),
            TokenBytes::Special(name) => [&[CONTROL], name].concat(),
        };
        let mut tokens: Vec<_> = tokens.into_iter().map(spell).collect();
        let vocabulary = tokens.len() as u32;
        let &end =
            ends.first().ok_or(Error::Grammar("the model has no end token to finish it with".into()))?;
        for &token in ends {
            let bytes = tokens.get_mut(token as usize).ok_or(Error::Token { token, vocabulary })?;
            if bytes.first() != Some(&CONTROL) {
                bytes.insert(0, CONTROL);
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary, end), &tokens).with_eos_tokens(ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let factory = ParserFactory::new_simple(&environment).map_err(fault)?;
        Ok(Self { factory, words: tokens.len().div_ceil(32) })
    }

    /// A matcher at the start of the text. A grammar that cannot be enforced in full is an error.
    pub fn compile(&self, grammar: &Grammar) -> Result<Matcher, Error> {
        limits::check_size(grammar)?;
        #[cfg(target_family = "wasm")]
        return self.compile_here(grammar);
        #[cfg(not(target_family = "wasm"))]
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || self.compile_here(grammar));
            thread.map_err(fault)?.join().map_err(|_| fault("the compiler broke down on it"))?
        })
    }

    fn compile_here(&self, grammar: &Grammar) -> Result<Matcher, Error> {
        let mut grammars = vec![lower(grammar)?];
        if let Grammar::Composed(_, parts) = grammar {
            for (index, part) in parts.iter().enumerate() {
                if matches!(part, Grammar::Composed(..)) {
                    return Err(fault("a composed grammar cannot be part of another"));
                }
                grammars.push(GrammarWithLexer { name: Some(format!("part_{index}")), ..lower(part)? });
            }
        }
        let source = GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None });
        let silent = Logger::new(0, 0);
        let limits = limits::parser_limits(grammar);
        let parser = self.factory.create_parser_from_init_ext(
            source,
            silent,
            InferenceCapabilities::default(),
            limits,
        );
        let mut parser = parser.map_err(fault)?;
        if let Some(warning) = parser.grammar_warnings().first() {
            return Err(fault(warning));
        }
        let mut matcher = Matcher::new(parser, self.words);
        matcher.mask()?;
        Ok(matcher)
    }
}

fn lower(grammar: &Grammar) -> Result<GrammarWithLexer, Error> {
    Ok(match grammar {
        Grammar::JsonSchema(schema) => {
            let mut schema = match schema {
                Value::Bool(true) => json!({}),
                Value::Object(_) => schema.clone(),
                _ => return Err(fault("a JSON Schema must be an object")),
            };
            super::schema::adapt(&mut schema);
            // This also replaces any options in the schema, some of which would skip keywords.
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
