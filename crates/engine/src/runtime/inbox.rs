//! Carries commands from every handle to the engine loop, and the loop's statistics and health back.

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
    /// A paused job may be able to go on: its caller has read its events, or its mask is ready.
    Resume(JobId),
    DropSnapshot(JobId),
    ClearCache(oneshot::Sender<()>),
    Exit,
}

/// Dropping a job can send a command, so no job may be dropped while the inbox is locked.
pub(crate) struct Inbox {
    /// The most requests that may be running or waiting.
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
        if let Some(error) = &state.failure {
            return Err(error.clone());
        }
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

    /// Records the loop's statistics, and that `finished` more requests have ended.
    pub fn publish(&self, stats: Stats, finished: usize) {
        let mut state = self.lock();
        state.stats = stats;
        state.open -= finished;
    }

    pub fn stats(&self) -> Stats {
        let state = self.lock();
        Stats { waiting: state.open - state.stats.running, ..state.stats }
    }

    pub fn health(&self) -> Result<()> {
        self.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Refuses every later call with `error`, unless an earlier error stands. Returns the commands not yet taken.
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
    if let Some(driver) = driver {
        driver.wake();
    }
}
