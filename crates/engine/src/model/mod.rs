//! From a model's files to a program and its weights.
//!
//! A [`Checkpoint`] presents any source under GGUF's names and keys. An architecture is a function that
//! describes the network to a builder, which records the ops and, for each weight, a recipe over the
//! checkpoint's rows. The [`Blueprint`] holds both, and follows the recipes when it loads.

mod architectures;
mod blocks;
mod blueprint;
mod builder;
mod checkpoint;
#[cfg(feature = "convert")]
mod convert;
mod draft;
mod error;
mod folder;
mod long_rope;
mod options;
mod recipe;
mod weights;

pub use blueprint::Blueprint;
pub use checkpoint::{Checkpoint, Tensor};
#[cfg(feature = "convert")]
pub use convert::{Quantization, convert, convert_replacing};
pub use draft::Draft;
pub(crate) use draft::{DSpark, Drafter, Drafting, Rollback};
pub use error::ModelError;
pub(crate) use long_rope::LongRope;
pub use options::{BuildOptions, CacheType};

type Result<T, E = ModelError> = std::result::Result<T, E>;
