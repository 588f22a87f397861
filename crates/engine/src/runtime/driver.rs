//! The engine's one loop: it takes commands, submits the scheduler's steps, and hands back their outputs.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_channel::oneshot;
use web_time::Instant;
use weftline_kernels::{self as kernels, BoxFuture, MaybeSend, Output, Pending, Phase, Runner, Step};

use super::inbox::{Command, Inbox};
use super::memory::Growth;
use super::queue::Queue;
use super::schedule::{Batch, Entry, Next, Scheduler};
use super::speculate::{Round, SmallModel, Speculator};
use crate::{Error, Result, Stats};

pub(super) trait Pause: FnMut() -> BoxFuture<'static, ()> + MaybeSend {}

impl<F: FnMut() -> BoxFuture<'static, ()> + MaybeSend> Pause for F {}

/// A step that has been submitted.
struct Flight {
    entries: Vec<Entry>,
    output: Pending<Vec<Output>>,
    /// Its draws, if they were submitted apart.
    draws: Option<Pending<Vec<Output>>>,
    /// The tokens that it decodes, if it has one row.
    solo: Option<u32>,
}

pub(super) struct Driver {
    flights: VecDeque<Flight>,
    /// How many steps may be in flight. With two, the device never waits for the host.
    depth: usize,
    /// When the device could begin on the oldest of them.
    busy_since: Instant,
    queue: Queue,
    scheduler: Scheduler,
    speculator: Option<Speculator>,
    inbox: Arc<Inbox>,
    pause: Option<Box<dyn Pause>>,
    /// Callers who wait for the next report.
    listeners: Vec<oneshot::Sender<()>>,
    device_bytes: u64,
}

impl Driver {
    pub fn new(
        runner: Box<dyn Runner>,
        scheduler: Scheduler,
        speculator: Option<Speculator>,
        inbox: Arc<Inbox>,
        overlaps: bool,
        pause: Option<Box<dyn Pause>>,
    ) -> Self {
        let mut driver = Self {
            flights: VecDeque::new(),
            depth: if overlaps { 2 } else { 1 },
            busy_since: Instant::now(),
            queue: Queue::new(runner),
            scheduler,
            speculator,
            inbox,
            pause,
            listeners: Vec::new(),
            device_bytes: 0,
        };
        driver.measure_memory();
        driver.report();
        driver
    }

    pub async fn run(mut self) {
        while self.take_commands() {
            match self.advance().await {
                Ok(()) => {}
                Err(error @ Error::DeviceLost(_)) => return self.shut_down(&error),
                Err(error) => {
                    self.flights.clear();
                    self.scheduler.fail_running(&error);
                }
            }
        }
    }

    /// Returns whether anyone still holds the engine.
    fn take_commands(&mut self) -> bool {
        for command in self.inbox.take() {
            match command {
                Command::Submit(jobs) => jobs.into_iter().for_each(|job| self.scheduler.add(job)),
                Command::Cancel(id) => self.scheduler.end(id, Err(Error::Cancelled)),
                Command::Resume(id) => self.scheduler.resume(id),
                Command::Unpin(id) => self.scheduler.unpin(id),
                Command::ClearCache(listener) => {
                    self.scheduler.memory.clear_cache();
                    self.speculator
                        .iter_mut()
                        .filter_map(Speculator::small_model)
                        .for_each(SmallModel::clear_cache);
                    self.listeners.push(listener);
                }
                Command::Exit => return false,
            }
        }
        true
    }

    /// Submits a step if one more may fly, or else waits for an output, or else for a command.
    async fn advance(&mut self) -> Result<()> {
        if self.speculate().await? {
            return Ok(());
        }
        let next = if self.flights.len() < self.depth { self.scheduler.next() } else { Next::Wait };
        self.report();
        match next {
            Next::Run(batch) => self.launch(batch).await,
            Next::Grow(growth) => self.grow(growth).await,
            Next::Wait if !self.flights.is_empty() => self.land().await,
            Next::Wait => {
                self.scheduler.memory.restore_ceilings();
                self.measure_memory();
                self.report();
                self.inbox.wait().await;
                Ok(())
            }
        }
    }

    /// Works towards a round of speculation, and returns whether one is due.
    async fn speculate(&mut self) -> Result<bool> {
        let Some(speculator) = &mut self.speculator else { return Ok(false) };
        let Some(count) = speculator.wish(&mut self.scheduler) else { return Ok(false) };
        if !self.flights.is_empty() {
            return self.land().await.map(|()| true);
        }
        match speculator.round(count, &mut self.scheduler, &mut self.queue).await? {
            Round::Advanced => self.end_step().await,
            Round::Grow(growth) => self.grow(growth).await?,
            Round::Declined => return Ok(false),
        }
        Ok(true)
    }

    async fn launch(&mut self, Batch { mut step, entries }: Batch) -> Result<()> {
        let solo = (step.rows() == 1 && step.selected() == 1).then_some(step.repeats);
        if self.flights.is_empty() {
            self.busy_since = Instant::now();
        }
        if !entries.iter().any(|entry| entry.masked) {
            self.flights.push_back(Flight {
                entries,
                output: self.queue.submit(vec![step]),
                draws: None,
                solo,
            });
            return Ok(());
        }
        // The forward pass needs no mask, so it runs while the host learns the last token and makes one.
        let mut sample = Step::new(step.plan, step.sequences.clone());
        (step.phase, sample.phase) = (Phase::Forward, Phase::Sample);
        step.sequences.iter_mut().for_each(|sequence| sequence.draw = None);
        let output = self.queue.submit(vec![step]);
        while !self.flights.is_empty() {
            self.land().await?;
        }
        for (entry, sequence) in entries.iter().zip(&mut sample.sequences).filter(|(entry, _)| entry.masked) {
            match self.scheduler.mask(entry.id) {
                Some(mask) => sequence.mask = mask,
                None => sequence.draw = None,
            }
        }
        self.flights.push_back(Flight {
            entries,
            output,
            draws: Some(self.queue.submit(vec![sample])),
            solo,
        });
        Ok(())
    }

    async fn land(&mut self) -> Result<()> {
        let Some(flight) = self.flights.pop_front() else { return Ok(()) };
        let mut output = flight.output.await?.pop().unwrap_or_default();
        if let Some(draws) = flight.draws {
            output.drawn = draws.await?.pop().unwrap_or_default().drawn;
        }
        self.scheduler.land(&flight.entries, &output);
        let since = std::mem::replace(&mut self.busy_since, Instant::now());
        if let (Some(speculator), Some(tokens)) = (&mut self.speculator, flight.solo) {
            speculator.stepped(tokens, self.busy_since - since);
        }
        self.end_step().await;
        Ok(())
    }

    async fn end_step(&mut self) {
        self.report();
        if let Some(pause) = &mut self.pause {
            pause().await;
        }
    }

    async fn grow(&mut self, growth: Growth) -> Result<()> {
        match self.queue.runner.reserve(growth.pool, growth.size).await {
            Ok(()) => self.scheduler.memory.grown(growth),
            Err(kernels::Error::OutOfMemory(_)) => self.scheduler.memory.refused(growth),
            Err(error) => return Err(error.into()),
        }
        self.measure_memory();
        Ok(())
    }

    fn measure_memory(&mut self) {
        let draft = self.speculator.as_mut().and_then(Speculator::small_model);
        let draft_bytes = draft.map_or(0, |model| model.engine.stats().device_bytes);
        self.device_bytes = self.queue.runner.memory_in_use() + draft_bytes;
    }

    /// Publishes the statistics before any answer, so that a caller who has one sees its memory freed.
    fn report(&mut self) {
        let stats = Stats { device_bytes: self.device_bytes, ..self.scheduler.stats() };
        self.inbox.report(stats, self.scheduler.ended.len());
        self.scheduler.ended.drain(..).for_each(|(job, outcome)| job.answer(outcome));
        for listener in self.listeners.drain(..) {
            // The caller need not have kept the future.
            listener.send(()).ok();
        }
    }

    fn shut_down(&mut self, error: &Error) {
        for command in self.inbox.close(error.clone()) {
            if let Command::Submit(jobs) = command {
                jobs.into_iter().for_each(|job| self.scheduler.add(job));
            }
        }
        self.scheduler.fail_all(error);
        self.report();
    }
}

impl Drop for Driver {
    /// However the loop ends, pending and later calls fail rather than wait.
    fn drop(&mut self) {
        self.inbox.close(Error::Stopped);
    }
}
