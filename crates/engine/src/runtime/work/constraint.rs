//! Gets each token's mask from a request's [`Constraint`], without letting a slow one hold up the batch.
//!
//! Usually the engine loop waits for a mask while the device runs the forward pass, which hides the mask's
//! cost. That wait delays the whole batch, so each request has an allowance of time. Once a request has used
//! it up, the loop never waits for it again: the request joins a step only when its mask is ready.

use std::sync::Arc;
use std::time::Duration;

use web_time::Instant;

use super::catch_panic;
use crate::{Constraint, Error, Result, ResumeHandle};

/// The allowance that a request starts with, and the most that it can save up.
const MAX_ALLOWANCE: Duration = Duration::from_millis(100);
/// What each token adds to the allowance. It is about the time of the shortest forward passes.
const ALLOWANCE_PER_TOKEN: Duration = Duration::from_millis(1);

pub(crate) enum NextMask {
    /// The tokens that may be sampled, as a bit set. `None` allows all.
    Ready(Option<Arc<[u32]>>),
    /// The mask is not ready. The request will be resumed when it is.
    Late,
}

pub(super) struct ConstraintState {
    constraint: Box<dyn Constraint>,
    resume: ResumeHandle,
    pace: Pace,
}

enum Pace {
    /// The loop waits for each mask, for up to the allowance.
    InStep { allowance: Duration },
    /// The request is paused until its next mask is ready.
    Slow { mask_is_ready: bool },
}

impl ConstraintState {
    pub fn new(constraint: Box<dyn Constraint>, resume: ResumeHandle) -> Self {
        Self { constraint, resume, pace: Pace::InStep { allowance: MAX_ALLOWANCE } }
    }

    pub fn is_waiting_for_mask(&self) -> bool {
        matches!(self.pace, Pace::Slow { mask_is_ready: false })
    }

    pub fn next_mask(&mut self) -> Result<NextMask> {
        let is_ready = match self.pace {
            Pace::InStep { allowance } => {
                let began = Instant::now();
                let is_ready = self.wait(allowance)?;
                let left = allowance.saturating_sub(began.elapsed()) + ALLOWANCE_PER_TOKEN;
                self.pace = match is_ready {
                    true => Pace::InStep { allowance: left.min(MAX_ALLOWANCE) },
                    false => Pace::Slow { mask_is_ready: false },
                };
                is_ready
            }
            Pace::Slow { mask_is_ready } => {
                self.pace = Pace::Slow { mask_is_ready: false };
                mask_is_ready
            }
        };
        if !is_ready {
            return Ok(NextMask::Late);
        }
        let mask = catch_panic("constraint", || self.constraint.mask())?;
        mask.map(NextMask::Ready).map_err(Error::Constraint)
    }

    /// Tells the constraint of the token that was sampled under its last mask.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        catch_panic("constraint", || self.constraint.accept(token))?.map_err(Error::Constraint)?;
        self.poll()
    }

    /// Asks a slow constraint whether its mask is ready, without waiting.
    pub fn poll(&mut self) -> Result<()> {
        if self.is_waiting_for_mask() {
            self.pace = Pace::Slow { mask_is_ready: self.wait(Duration::ZERO)? };
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<bool> {
        catch_panic("constraint", || self.constraint.wait_for_mask(timeout, &self.resume))
    }
}
