//! Turns a grammar into the list of grammars that llguidance compiles, within the limits.

use llguidance::JsonCompileOptions;
use llguidance::api::GrammarWithLexer;
use llguidance::toktrie::TokTrie;
use serde_json::{Value, json};

use super::limits::{self, Effort};
use super::matcher::grammar_error;
use super::validation::Validator;
use super::{gbnf, schema, schema_limits};
use crate::{Error, Grammar};

/// The name of a capture that must be validated is this prefix and the index of its validator.
pub(super) const CAPTURE_PREFIX: &str = "weftline_value_";

/// The whitespace that JSON may have between tokens. It allows pretty-printing, but stops a model from
/// writing spaces for ever.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,40}";

#[derive(Default)]
pub(super) struct Assembly {
    /// The text follows the first grammar, which refers to the others by name.
    pub grammars: Vec<GrammarWithLexer>,
    pub validators: Vec<Validator>,
    pub has_gbnf: bool,
}

impl Assembly {
    pub fn of(grammar: &Grammar, vocabulary: &TokTrie, effort: Effort) -> Result<Self, Error> {
        let mut assembly = Self::default();
        if let Grammar::Composed(source, parts) = grammar {
            limits::check_depth(source)?;
            assembly.grammars.push(GrammarWithLexer::from_lark(source.clone()));
            for (index, part) in parts.iter().enumerate() {
                assembly.add(format!("part_{index}"), part, vocabulary, effort)?;
            }
        } else {
            assembly.add("whole".to_owned(), grammar, vocabulary, effort)?;
        }
        Ok(assembly)
    }

    fn add(
        &mut self,
        name: String,
        grammar: &Grammar,
        vocabulary: &TokTrie,
        effort: Effort,
    ) -> Result<(), Error> {
        let lark = match grammar {
            Grammar::JsonSchema(schema) => return self.add_schema(name, schema, "the answer", true, effort),
            Grammar::Arguments { tool, schema, is_strict } => {
                return self.add_schema(name, schema, &format!("the call of `{tool}`"), *is_strict, effort);
            }
            Grammar::Regex(pattern) => {
                limits::check_source(pattern)?;
                // The group keeps an empty pattern, or a final backslash, from changing the Lark around it.
                format!("start: /{}/", llguidance::regex_to_lark(&format!("{pattern}(?:)"), "dw"))
            }
            Grammar::Lark(source) if gbnf::is_gbnf(source) => {
                limits::check_source(source)?;
                let lark = gbnf::to_lark(source, vocabulary)?;
                limits::check_alternatives(&lark)?;
                self.has_gbnf = true;
                lark
            }
            Grammar::Lark(source) => {
                limits::check_lark(source, effort)?;
                source.clone()
            }
            Grammar::Composed(..) => {
                return Err(grammar_error("a composed grammar cannot be part of another"));
            }
        };
        self.push(name, GrammarWithLexer::from_lark(lark));
        Ok(())
    }

    /// Adds the grammar of a JSON Schema. `subject` names the JSON value in error messages.
    fn add_schema(
        &mut self,
        mut name: String,
        original: &Value,
        subject: &str,
        is_strict: bool,
        effort: Effort,
    ) -> Result<(), Error> {
        let original = match original {
            Value::Bool(true) => &json!({}),
            Value::Object(_) => original,
            _ => return Err(grammar_error("a JSON Schema must be an object")),
        };
        schema_limits::check(original, effort)?;
        let schema::Adapted { mut schema, is_relaxed } = schema::adapt(original, is_strict);
        if schema == false {
            return Err(grammar_error("the schema's `not` allows no value"));
        }
        if is_relaxed {
            schema_limits::check(&schema, effort)?;
        }
        if is_relaxed && is_strict {
            let capture = format!("{CAPTURE_PREFIX}{}", self.validators.len());
            let wrapper = format!("start: value\nvalue[capture=\"{capture}\"]: @{capture}");
            self.push(name, GrammarWithLexer::from_lark(wrapper));
            self.validators.push(Validator { subject: subject.to_owned(), schema: original.clone() });
            name = capture;
        }
        // These options also replace any in the schema, some of which would make llguidance skip keywords.
        let whitespace_pattern = Some(JSON_WHITESPACE.into());
        JsonCompileOptions { whitespace_pattern, ..Default::default() }.apply_to(&mut schema);
        self.push(name, GrammarWithLexer::from_json_schema(schema));
        Ok(())
    }

    fn push(&mut self, name: String, grammar: GrammarWithLexer) {
        self.grammars.push(GrammarWithLexer { name: Some(name), ..grammar });
    }
}
