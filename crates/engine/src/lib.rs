//! Model definitions, loading and scheduling over any Weftline backend.

mod model;

pub use model::{Blueprint, BuildOptions, Checkpoint, ModelError, Tensor};

mod runtime;

pub use runtime::{
    CancelHandle, Constraint, Engine, EngineBuilder, Error, Event, Finish, Generation, LogProbs,
    MemoryEstimate, Progress, Prompt, Readout, ReadoutRequest, Reply, Request, Result, Snapshot, Stats, Task,
    Token, Usage,
};
#[cfg(feature = "convert")]
pub use model::{Quantization, convert};
