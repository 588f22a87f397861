//! Constrained decoding (structured output): grammars, and the token masks that make a reply follow one.

#[cfg(feature = "grammar")]
mod assembly;
#[cfg(all(feature = "grammar", not(target_family = "wasm")))]
mod backtracking;
#[cfg(feature = "grammar")]
mod compiler;
#[cfg(feature = "grammar")]
mod gbnf;
#[cfg(feature = "grammar")]
mod intersections;
#[cfg(feature = "grammar")]
mod limits;
#[cfg(feature = "grammar")]
mod matcher;
#[cfg(feature = "grammar")]
mod pattern;
#[cfg(feature = "grammar")]
mod schema;
#[cfg(feature = "grammar")]
mod schema_limits;
#[cfg(feature = "grammar")]
mod validation;

#[cfg(feature = "grammar")]
pub use compiler::{GrammarCompiler, TokenBytes};
#[cfg(feature = "grammar")]
pub use matcher::Matcher;
#[cfg(feature = "grammar")]
pub use schema::ENFORCED_FORMATS;
use serde_json::Value;

/// The texts that a reply may be. A grammar is not checked until it is compiled for a vocabulary.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grammar {
    /// JSON that follows this JSON Schema.
    JsonSchema(Value),
    /// Text that this regular expression matches as a whole.
    Regex(String),
    /// Text that the `start` rule derives, in llguidance's dialect of Lark. A source with a line that begins
    /// `name ::=` is read as llama.cpp's GBNF instead, and starts at `root`.
    Lark(String),
    /// JSON for the arguments of a tool, or for one of them.
    Arguments {
        /// The tool's name, for error messages.
        tool: String,
        /// The JSON Schema of the arguments.
        schema: Value,
        /// Whether the whole schema must hold. If not, whatever cannot be enforced is left out.
        is_strict: bool,
    },
    /// A Lark grammar in which `@part_0`, `@part_1` and so on stand for the listed grammars. A listed grammar
    /// cannot itself be `Composed`.
    Composed(String, Vec<Grammar>),
}

impl Grammar {
    /// The length of the grammar's source in bytes, which is a rough measure of the time to compile it.
    pub fn source_len(&self) -> usize {
        match self {
            Self::JsonSchema(schema) | Self::Arguments { schema, .. } => schema.to_string().len(),
            Self::Regex(source) | Self::Lark(source) => source.len(),
            Self::Composed(source, parts) => source.len() + parts.iter().map(Self::source_len).sum::<usize>(),
        }
    }
}
