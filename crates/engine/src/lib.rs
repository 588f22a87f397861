#![doc = include_str!("../README.md")]

mod model;
mod runtime;

pub use model::{Blueprint, BuildOptions, Checkpoint, ModelError, Tensor};
#[cfg(feature = "convert")]
pub use model::{Quantization, convert};
pub use runtime::{
    CancelHandle, Constraint, Engine, EngineBuilder, Error, Event, Finish, Generation, LogProbs,
    MemoryEstimate, Progress, Prompt, Readout, ReadoutRequest, Reply, Request, Result, Snapshot, Stats, Task,
    Token, Usage,
};
