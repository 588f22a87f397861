//! Gets each token's mask from a request's [`Constraint`], without letting a slow one hold up the batch.
//!
//! Usually the engine loop waits for a mask while the device runs the forward pass, which hides the mask's
//! cost. That wait delays the whole batch, so all requests together have one allowance of time for it. If a
//! mask is not ready within the allowance, the loop never waits for that request again: the request joins a
//! step only when its mask is ready.

use std::sync::Arc;
use std::time::Duration;

use web_time::Instant;

use super::catch_panic;
use crate::{Constraint, Error, Result, ResumeHandle};

/// The most waiting time that can be saved up.
const MAX_ALLOWANCE: Duration = Duration::from_millis(100);
/// What each step adds to the allowance. It is about the time of the shortest forward passes.
const ALLOWANCE_PER_STEP: Duration = Duration::from_millis(1);
/// The allowance also grows by the time that passes, divided by this, so longer steps hide slower masks.
const ELAPSED_TIME_DIVISOR: u32 = 4;

/// How long the engine loop may still wait for masks.
pub(crate) struct MaskAllowance {
    left: Duration,
    refilled: Instant,
}

impl MaskAllowance {
    pub fn new() -> Self {
        Self { left: MAX_ALLOWANCE, refilled: Instant::now() }
    }

    /// Adds what one more step earns.
    pub fn refill(&mut self) {
        let now = Instant::now();
        let earned = ALLOWANCE_PER_STEP + (now - self.refilled) / ELAPSED_TIME_DIVISOR;
        self.left = (self.left + earned).min(MAX_ALLOWANCE);
        self.refilled = now;
    }
}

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
    InStep,
    /// The request is paused until its next mask is ready.
    Slow { mask_is_ready: bool },
}

impl ConstraintState {
    pub fn new(constraint: Box<dyn Constraint>, resume: ResumeHandle) -> Self {
        Self { constraint, resume, pace: Pace::InStep }
    }

    /// Lets a constraint begin on its first mask, so that the mask is computed during prefill.
    pub fn start(&mut self) -> Result<()> {
        self.wait(Duration::ZERO).map(drop)
    }

    pub fn is_waiting_for_mask(&self) -> bool {
        matches!(self.pace, Pace::Slow { mask_is_ready: false })
    }

    pub fn next_mask(&mut self, allowance: &mut MaskAllowance) -> Result<NextMask> {
        let is_ready = match self.pace {
            Pace::InStep => {
                let began = Instant::now();
                let is_ready = self.wait(allowance.left)?;
                allowance.left = allowance.left.saturating_sub(began.elapsed());
                if !is_ready {
                    self.pace = Pace::Slow { mask_is_ready: false };
                }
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
