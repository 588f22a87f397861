#![doc = include_str!("../README.md")]

mod added;
mod byte_level;
mod decode;
mod error;
mod export;
mod folder;
mod from_gguf;
mod from_json;
mod limits;
mod merge;
mod pre;
mod sentencepiece;
mod spec;
mod split;
mod stop;
mod text;
mod tokenizer;
mod vocab;

pub use decode::Decoder;
pub use error::{Error, Result};
pub use folder::TokenizerFiles;
// For the engine, which reads the other files of the same folder.
#[doc(hidden)]
pub use limits::parse_json;
pub use stop::StopMatcher;
pub use tokenizer::{Encoding, Markers, Tokenizer};
pub use vocab::TokenKind;
