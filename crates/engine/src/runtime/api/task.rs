use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_channel::oneshot;
use futures_lite::{FutureExt, Stream, future};

use crate::runtime::channel::Channel;
use crate::runtime::inbox::{Command, Inbox, JobId};
use crate::{Engine, Error, Event, Progress, Reply, Result};

/// Cancels one request from anywhere, within a step. It does not keep the engine alive.
#[derive(Clone)]
pub struct CancelHandle {
    id: JobId,
    inbox: Arc<Inbox>,
}

impl CancelHandle {
    /// Ends a generation with [`Finish::Cancelled`](crate::Finish::Cancelled), and any other request with
    /// [`Error::Cancelled`]. It does nothing to a request that has ended.
    pub fn cancel(&self) {
        self.inbox.send(Command::Cancel(self.id));
    }
}

/// Lets a [`Constraint`](crate::Constraint) say from any thread that its late mask is ready.
#[derive(Clone)]
pub struct ResumeHandle {
    id: JobId,
    inbox: Arc<Inbox>,
}

impl ResumeHandle {
    pub(super) fn new(id: JobId, inbox: Arc<Inbox>) -> Self {
        Self { id, inbox }
    }

    /// Has the engine look at the paused request again. It does nothing to a request that has ended.
    pub fn resume(&self) {
        self.inbox.send(Command::Resume(self.id));
    }
}

/// A request under way, as a future of its result. It runs unpolled, and dropping it cancels it.
#[must_use = "dropping it cancels the request"]
pub struct Task<T> {
    id: JobId,
    engine: Engine,
    channel: Arc<Channel>,
    result: oneshot::Receiver<Result<T>>,
}

impl<T> Task<T> {
    pub(super) fn new(
        id: JobId,
        engine: Engine,
        channel: Arc<Channel>,
        result: oneshot::Receiver<Result<T>>,
    ) -> Self {
        Self { id, engine, channel, result }
    }

    /// A handle that cancels the request.
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle { id: self.id, inbox: self.engine.inbox().clone() }
    }

    /// How much of the prompt has been prefilled.
    pub fn progress(&self) -> Progress {
        self.channel.progress()
    }

    /// Blocks this thread until the result is there.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn wait(self) -> Result<T> {
        future::block_on(self)
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.result.poll(context).map(|result| result.unwrap_or(Err(Error::Stopped)))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if !self.channel.is_closed() {
            self.cancel_handle().cancel();
        }
    }
}

/// A reply under way: both a [`Stream`] and a blocking [`Iterator`] of [`Event`]s, which end with
/// [`Event::Done`] or an error. Dropping it cancels the request.
#[must_use = "dropping it cancels the request"]
#[derive(Debug)]
pub struct Generation {
    task: Task<Reply>,
    ended: bool,
}

impl Generation {
    pub(super) fn new(task: Task<Reply>) -> Self {
        Self { task, ended: false }
    }

    /// A handle that cancels the request.
    pub fn cancel_handle(&self) -> CancelHandle {
        self.task.cancel_handle()
    }

    /// The next event, or `None` after the last.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Skips the remaining events and gives the whole reply.
    pub async fn reply(mut self) -> Result<Reply> {
        while let Some(event) = self.next_event().await {
            if let Event::Done(reply) = event? {
                return Ok(reply);
            }
        }
        Err(Error::Invalid("the reply has already been taken from this generation".into()))
    }

    /// Blocks this thread until the whole reply is there.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn wait(self) -> Result<Reply> {
        future::block_on(self.reply())
    }
}

impl Stream for Generation {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let task = &mut self.task;
        let resume = || task.engine.inbox().send(Command::Resume(task.id));
        if let Some(event) = ready!(task.channel.poll(context, resume)) {
            return Poll::Ready(Some(Ok(event)));
        }
        let result = ready!(task.poll(context));
        self.ended = true;
        Poll::Ready(Some(result.map(Event::Done)))
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Iterator for Generation {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        future::block_on(self.next_event())
    }
}

impl fmt::Debug for CancelHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelHandle").field("id", &self.id).finish_non_exhaustive()
    }
}

impl fmt::Debug for ResumeHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResumeHandle").field("id", &self.id).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("id", &self.id).finish_non_exhaustive()
    }
}
