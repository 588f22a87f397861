#![doc = include_str!("../README.md")]

mod added;
mod byte_level;
mod decode;
mod error;
mod export;
mod folder;
mod from_gguf;
mod from_json;
mod merge;
mod pre;
mod sentencepiece;
mod spec;
mod stop;
mod text;
mod tokenizer;
mod vocab;

pub use decode::Decoder;
pub use error::{Error, Result};
pub use folder::TokenizerFiles;
pub use stop::StopMatcher;
pub use tokenizer::{Encoding, Markers, Tokenizer};
pub use vocab::TokenKind;
