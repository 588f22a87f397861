//! Decides who runs. It hands out steps and takes their outputs, and never sees a device.

mod batch;
mod job;
mod marks;
mod round;
mod running;
mod scheduler;

pub(super) use batch::{Batch, Entry, Limits};
pub(super) use job::Job;
pub(super) use round::{Soloist, Stage};
pub(super) use scheduler::{Next, Scheduler};
