//! What callers hold: the handle, its requests and their results.

mod builder;
mod engine;
mod prompt;
mod readout;
mod reply;
mod request;
mod speculation;
mod stats;
mod task;

pub use builder::{EngineBuilder, Runners};
pub use engine::Engine;
pub(crate) use engine::ModelInfo;
pub use prompt::{Prompt, Snapshot};
pub use readout::{Readout, ReadoutRequest};
pub use reply::{Event, Finish, LogProbs, Progress, Reply, Token, Usage};
pub(crate) use request::LogitsHook;
pub use request::{Constraint, Request};
pub use speculation::{Speculate, Speculation};
pub use stats::{MemoryEstimate, Stats};
pub use task::{CancelHandle, Generation, ResumeHandle, Task};
