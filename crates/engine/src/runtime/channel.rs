//! Carries one request's events from the engine loop to its caller, with backpressure.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use crate::{Event, Progress, Token};

/// Sending never blocks or fails. Instead the channel says when it is full, and the scheduler pauses
/// the request until its caller has read half of the events.
pub(crate) struct Channel {
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tokens: VecDeque<Token>,
    progress: Progress,
    progress_unread: bool,
    full: bool,
    closed: bool,
    reader: Option<Waker>,
}

impl Channel {
    pub fn new(capacity: usize, prompt_tokens: u32) -> Self {
        let progress = Progress { done: 0, total: prompt_tokens };
        Self { capacity, state: Mutex::new(State { progress, ..State::default() }) }
    }

    pub fn send(&self, tokens: Vec<Token>) {
        self.update(|state| {
            state.tokens.extend(tokens);
            state.full |= state.tokens.len() >= self.capacity;
        });
    }

    /// Reports that `done` prompt tokens are computed. A caller who lags sees only the latest report.
    pub fn report_progress(&self, done: u32) {
        self.update(|state| {
            // A request that was preempted may compute some tokens again.
            state.progress_unread |= done > state.progress.done;
            state.progress.done = state.progress.done.max(done);
        });
    }

    pub fn close(&self) {
        self.update(|state| state.closed = true);
    }

    pub fn is_full(&self) -> bool {
        self.lock().full
    }

    pub fn is_closed(&self) -> bool {
        self.lock().closed
    }

    pub fn progress(&self) -> Progress {
        self.lock().progress
    }

    /// The next event, or `None` once the channel is closed and empty. Calls `resume` when the channel stops
    /// being full.
    pub fn poll(&self, context: &Context<'_>, resume: impl FnOnce()) -> Poll<Option<Event>> {
        let mut state = self.lock();
        if std::mem::take(&mut state.progress_unread) {
            return Poll::Ready(Some(Event::Prefill(state.progress)));
        }
        let token = state.tokens.pop_front();
        if token.is_none() && !state.closed {
            state.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        if state.full && state.tokens.len() <= self.capacity / 2 {
            state.full = false;
            drop(state);
            resume();
        }
        Poll::Ready(token.map(Event::Token))
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        let reader = state.reader.take();
        drop(state);
        if let Some(reader) = reader {
            reader.wake();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
