//! A request as the loop knows it, whether or not it has a place in the batch.

use std::sync::Arc;

use web_time::Instant;

use crate::runtime::channel::Channel;
use crate::runtime::inbox::JobId;
use crate::runtime::work::{Work, Writer};
use crate::{Prompt, Result, Snapshot, Usage};

pub(crate) struct Job {
    pub id: JobId,
    /// The prompt, then every token known to be drawn, even past a stop string.
    pub tokens: Vec<u32>,
    pub boundaries: Vec<u32>,
    pub snapshot: Option<Snapshot>,
    pub cached: bool,
    pub work: Work,
    pub channel: Outlet,
    pub usage: Usage,
    pub phase: Phase,
    /// When `phase` began.
    since: Instant,
}

/// Which of a request's times is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Queued,
    Prefill,
    Decode,
}

/// Closes the channel however the job ends, so that no reader waits for ever.
pub(crate) struct Outlet(pub Arc<Channel>);

impl Drop for Outlet {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Job {
    pub fn new(id: JobId, prompt: Prompt, work: Work, channel: Arc<Channel>) -> Self {
        let Prompt { ids: tokens, boundaries, snapshot, cached } = prompt;
        let usage = Usage { prompt_tokens: tokens.len() as u32, ..Usage::default() };
        let (channel, phase, since) = (Outlet(channel), Phase::Queued, Instant::now());
        Self { id, tokens, boundaries, snapshot, cached, work, channel, usage, phase, since }
    }

    pub fn length(&self) -> u32 {
        self.tokens.len() as u32
    }

    /// Whether it must wait for its reader.
    pub fn is_paused(&self) -> bool {
        self.channel.0.is_full()
    }

    /// The tokens that may come from a cache: those before the first whose row it needs.
    pub fn reusable(&self) -> &[u32] {
        let length = match &self.work {
            Work::Write(..) => self.length() - 1,
            Work::Read(reader, _) => reader.next_position().unwrap_or(0),
            Work::Pin(..) => self.length(),
        };
        &self.tokens[..length as usize]
    }

    /// Its writer, if it has tokens left to draw.
    pub fn writer(&self) -> Option<&Writer> {
        match &self.work {
            Work::Write(writer, _) if self.length() < writer.limit => Some(writer),
            _ => None,
        }
    }

    /// Adds the time so far to the running phase, and goes on with `next`.
    pub fn enter(&mut self, next: Phase) {
        let now = Instant::now();
        *match self.phase {
            Phase::Queued => &mut self.usage.queued,
            Phase::Prefill => &mut self.usage.prefill,
            Phase::Decode => &mut self.usage.decode,
        } += now - self.since;
        (self.phase, self.since) = (next, now);
    }

    pub fn answer(self, outcome: Result<()>) {
        // Closed first, so that a caller who drops the finished task has nothing to cancel.
        drop(self.channel);
        self.work.answer(outcome, self.usage);
    }
}
