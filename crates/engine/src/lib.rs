//! Model definitions, loading and scheduling over any Weftline backend.

mod model;

pub use model::{Blueprint, BuildOptions, Checkpoint, ModelError, Tensor};
