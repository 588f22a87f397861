//! Runs requests on a compiled program.
//!
//! `api` is what callers hold, and `inbox` and `channel` tie it to the loop in `driver`. The loop asks
//! `schedule` for each step, which asks `memory` for pages and slots; `work` turns outputs into results.

mod api;
mod channel;
mod driver;
mod error;
mod inbox;
mod memory;
mod schedule;
mod work;

pub use api::{
    CancelHandle, Constraint, Engine, EngineBuilder, Event, Finish, Generation, LogProbs, MemoryEstimate,
    Progress, Prompt, Readout, ReadoutRequest, Reply, Request, Snapshot, Stats, Task, Token, Usage,
};
pub use error::{Error, Result};
