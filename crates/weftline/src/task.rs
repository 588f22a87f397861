//! The future of a readout or a snapshot.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_lite::FutureExt;

use crate::{CancelHandle, Model, Progress, Result};

/// The future of a readout or a snapshot. The request runs even if the future is not polled, and dropping
/// the future cancels the request. It wraps the engine's own task, and keeps the model open.
#[derive(Debug)]
#[must_use = "dropping it cancels the request"]
pub struct Task<T> {
    /// This field is dropped before the model, whose thread ends only when the engine's last task is gone.
    task: weftline_engine::Task<T>,
    _model: Model,
}

impl<T> Task<T> {
    pub(crate) fn new(task: weftline_engine::Task<T>, model: Model) -> Self {
        Self { task, _model: model }
    }

    /// A handle that cancels the request.
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle::of_request(self.task.cancel_handle())
    }

    /// How much of the request's prompt has been evaluated.
    pub fn progress(&self) -> Progress {
        self.task.progress()
    }

    /// Blocks this thread until the result is ready.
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
