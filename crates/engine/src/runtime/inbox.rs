//! Carries commands from every handle to the loop, and its statistics and health back.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use futures_channel::oneshot;
use futures_lite::future;

use super::schedule::Job;
use crate::{Error, Result, Stats};

/// Names a request, and the snapshot that it makes. Older requests have lower ids.
pub(crate) type JobId = u64;

pub(crate) enum Command {
    Submit(Vec<Job>),
    Cancel(JobId),
    /// The reader of a full channel has caught up.
    Resume(JobId),
    /// The snapshot was dropped.
    Unpin(JobId),
    ClearCache(oneshot::Sender<()>),
    Exit,
}

/// Dropping a job can send a command, so none may be dropped under the lock.
pub(crate) struct Inbox {
    /// The most requests that may be open.
    pub limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    commands: Vec<Command>,
    driver: Option<Waker>,
    last_id: JobId,
    /// Requests that were accepted and have not ended.
    open: usize,
    stats: Stats,
    failure: Option<Error>,
}

impl Inbox {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default() }
    }

    pub fn next_id(&self) -> JobId {
        let mut state = self.lock();
        state.last_id += 1;
        state.last_id
    }

    /// Accepts all of `jobs` or none.
    pub fn submit(&self, jobs: Vec<Job>) -> Result<()> {
        let mut state = self.lock();
        state.failure.clone().map_or(Ok(()), Err)?;
        if state.open + jobs.len() > self.limit {
            return Err(Error::QueueFull { limit: self.limit });
        }
        state.open += jobs.len();
        deliver(state, Command::Submit(jobs));
        Ok(())
    }

    pub fn send(&self, command: Command) {
        let state = self.lock();
        if state.failure.is_none() {
            deliver(state, command);
        }
    }

    pub fn take(&self) -> Vec<Command> {
        std::mem::take(&mut self.lock().commands)
    }

    /// Waits until there is a command to take.
    pub async fn wait(&self) {
        future::poll_fn(|context| {
            let mut state = self.lock();
            if state.commands.is_empty() {
                state.driver = Some(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(())
        })
        .await;
    }

    /// Records the loop's state, and that `ended` more requests have left the queue.
    pub fn report(&self, stats: Stats, ended: usize) {
        let mut state = self.lock();
        state.stats = stats;
        state.open -= ended;
    }

    pub fn stats(&self) -> Stats {
        let state = self.lock();
        Stats { waiting: state.open - state.stats.running, ..state.stats }
    }

    pub fn health(&self) -> Result<()> {
        self.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Refuses everything from now on, for the first reason given, and returns the commands not yet taken.
    pub fn close(&self, error: Error) -> Vec<Command> {
        let mut state = self.lock();
        state.failure.get_or_insert(error);
        std::mem::take(&mut state.commands)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn deliver(mut state: MutexGuard<'_, State>, command: Command) {
    state.commands.push(command);
    let driver = state.driver.take();
    drop(state);
    driver.into_iter().for_each(Waker::wake);
}
