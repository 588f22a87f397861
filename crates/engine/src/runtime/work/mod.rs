//! What each kind of request does with the outputs of its steps.

mod constraint;
mod generation;
mod logits;
mod scoring;

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_channel::oneshot;

pub(super) use self::constraint::{MaskAllowance, NextMask};
pub(super) use self::generation::{GenerationState, SampledToken};
pub(super) use self::scoring::ScoringState;
use crate::{Error, Readout, Reply, Result, Snapshot, Usage};

/// Sends a request's result to its caller.
pub(super) type Answer<T> = oneshot::Sender<Result<T>>;

pub(crate) enum Work {
    Generation(Box<GenerationState>, Answer<Reply>),
    /// A readout: logits, hidden states or scores of given tokens.
    Scoring(Box<ScoringState>, Answer<Readout>),
    Snapshot(Snapshot, Answer<Snapshot>),
}

impl Work {
    /// Sends the result. The caller may have left, which is no error.
    pub fn answer(self, outcome: Result<()>, usage: Usage) {
        match self {
            Self::Generation(generation, answer) => drop(answer.send(generation.into_reply(outcome, usage))),
            Self::Scoring(scoring, answer) => {
                drop(answer.send(outcome.map(|()| scoring.into_readout(usage))))
            }
            Self::Snapshot(snapshot, answer) => drop(answer.send(outcome.map(|()| snapshot))),
        }
    }
}

/// Runs code that a request brought along, such as its logits hook. A panic fails only that request, which
/// then never calls the code again.
fn catch_panic<T>(culprit: &'static str, call: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().copied();
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        Error::Panicked { culprit, message: literal.or(formatted).unwrap_or("no message").into() }
    })
}
