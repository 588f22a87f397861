//! Runs requests on a compiled program.
//!
//! `api` is what callers hold, and `inbox` and `channel` tie it to the loop in `driver`. The loop asks
//! `schedule` for each step, which asks `memory` for pages and slots; `work` turns outputs into results.
//! With a draft, the loop gives a reply that runs alone to `speculate`.

mod api;
mod channel;
mod driver;
mod error;
mod inbox;
mod memory;
mod queue;
mod schedule;
mod speculate;
mod work;

pub use api::{
    CancelHandle, Constraint, Engine, EngineBuilder, Event, Finish, Generation, LogProbs, MemoryEstimate,
    Progress, Prompt, Readout, ReadoutRequest, Reply, Request, Runners, Snapshot, Speculate, Speculation,
    Stats, Task, Token, Usage,
};
pub use error::{Error, Result};

/// The most tokens in a sequence in endless mode. RoPE's angles are f32, and grow coarse beyond it.
pub(crate) const ENDLESS_LENGTH: u32 = 1 << 21;
