//! A readout or snapshot under way.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_lite::FutureExt;

use crate::{CancelHandle, Model, Progress, Result};

/// A request under way, as a future of its result. It runs unpolled, and dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping it cancels the request"]
pub struct Task<T> {
    /// Before the model, whose thread ends only when the engine's last task is gone.
    task: weftline_engine::Task<T>,
    _model: Model,
}

impl<T> Task<T> {
    pub(crate) fn new(task: weftline_engine::Task<T>, model: Model) -> Self {
        Self { task, _model: model }
    }

    /// A handle that cancels it.
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle::of_request(self.task.cancel_handle())
    }

    /// How much of its prompt has been evaluated.
    pub fn progress(&self) -> Progress {
        self.task.progress()
    }

    /// Blocks this thread until the result is there.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(self) -> Result<T> {
        futures_lite::future::block_on(self)
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.task.poll(context).map_err(Into::into)
    }
}
