//! The way to the runner.

use weftline_kernels::{Output, Pending, Runner, Step};

/// A runner, and a step that is booked as submitted but can wait to share the next submission.
pub(super) struct Queue {
    pub runner: Box<dyn Runner>,
    deferred: Option<Step>,
}

impl Queue {
    pub fn new(runner: Box<dyn Runner>) -> Self {
        Self { runner, deferred: None }
    }

    /// The outputs end with those of `steps`.
    pub fn submit(&mut self, steps: Vec<Step>) -> Pending<Vec<Output>> {
        self.runner.submit(&self.deferred.take().into_iter().chain(steps).collect::<Vec<_>>())
    }

    /// Keeps a step that reads nothing back. It must directly follow a submission.
    pub fn defer(&mut self, step: Option<Step>) {
        self.deferred = step;
    }
}
