//! The errors of reading and writing GGUF files.

use std::io;
use std::path::PathBuf;

use crate::Format;

/// The result of reading or writing a GGUF file.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a GGUF file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot open {}: {cause}", path.display())]
    Open { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("not a GGUF file: {0}")]
    NotGguf(&'static str),
    #[error("GGUF version {0} is not supported (2 and 3 are); convert the model again")]
    Version(u32),
    #[error("the file is cut short: it has {length} bytes, but {what} needs {needed}; download it again")]
    Truncated { what: String, length: u64, needed: u64 },
    #[error("the GGUF header is damaged: {0}")]
    Malformed(String),
    #[error("the GGUF header has {count} {what}, over the limit of {limit}")]
    Limit { what: &'static str, count: u64, limit: u64 },
    #[error("{} is missing: a split model needs all of its files in one folder", .0.display())]
    MissingShard(PathBuf),
    #[error("the files of this split model do not belong together: {0}")]
    Shards(String),
    #[error("the metadata lacks the key `{0}`")]
    MissingKey(String),
    #[error("the metadata key `{key}` should be {expected}, but is {found}")]
    KeyType { key: String, expected: &'static str, found: String },
    #[error(
        "tensor `{tensor}` has the unsupported type {name}; use another quantization, such as Q4_K_M or Q8_0"
    )]
    TensorType { tensor: String, name: String },
    #[error("tensor `{tensor}` {problem}")]
    Tensor { tensor: String, problem: String },
    #[error("{count} {unit} do not make whole {format} blocks")]
    PartialBlock { format: Format, count: usize, unit: &'static str },
    #[error("{0} can be read but not written; F32, F16, BF16, Q8_0 and Q4_0 can")]
    NoEncoder(Format),
    #[error("the tensors hold {expected} bytes, but {written} were written")]
    DataLength { expected: u64, written: u64 },
}
