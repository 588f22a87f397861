//! Structured output: what a text must look like, and the token masks that make it so.

#[cfg(feature = "grammar")]
mod compiler;
#[cfg(feature = "grammar")]
mod limits;
#[cfg(feature = "grammar")]
mod matcher;
#[cfg(feature = "grammar")]
mod schema;

#[cfg(feature = "grammar")]
pub use compiler::{GrammarCompiler, TokenBytes};
#[cfg(feature = "grammar")]
pub use matcher::Matcher;
use serde_json::Value;

/// A set of texts. Nothing is checked until it is compiled for a vocabulary.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grammar {
    /// JSON that follows this JSON Schema.
    JsonSchema(Value),
    /// Text that this regular expression matches as a whole.
    Regex(String),
    /// Text that the `start` rule derives, in llguidance's dialect of Lark.
    Lark(String),
    /// Lark in which `@part_0`, `@part_1` and so on stand for other grammars, none of them composed.
    Composed(String, Vec<Grammar>),
}

impl Grammar {
    /// The length of its source in bytes, which tells roughly how long it takes to compile.
    pub fn source_len(&self) -> usize {
        match self {
            Self::JsonSchema(schema) => schema.to_string().len(),
            Self::Regex(source) | Self::Lark(source) => source.len(),
            Self::Composed(source, parts) => source.len() + parts.iter().map(Self::source_len).sum::<usize>(),
        }
    }
}
