use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use weftline_kernels::{Drawn, Output, PAGE_TOKENS};

use super::batch::{self, Batch, Entry, Limits};
use super::job::Job;
use super::running::Running;
use crate::runtime::inbox::JobId;
use crate::runtime::memory::{Growth, Memory, Room, common_prefix};
use crate::runtime::work::Work;
use crate::{Error, Result, Stats};

/// What the loop should do now.
pub(crate) enum Next {
    Run(Batch),
    Grow(Growth),
    /// Nothing, until an output or a command comes.
    Wait,
}

pub(crate) struct Scheduler {
    pub(super) limits: Limits,
    pub memory: Memory,
    /// Ids are in order of age, so a job that gave way returns to the front.
    waiting: BTreeMap<JobId, Job>,
    pub(super) running: BTreeMap<JobId, Running>,
    /// Jobs that gave way while they waited for their readers.
    parked: HashMap<JobId, Job>,
    /// Jobs that have yet to be answered.
    pub ended: Vec<(Job, Result<()>)>,
    free_lanes: Vec<u32>,
    /// Whether memory ran short since a job or a snapshot last ended. More jobs would only be pushed out.
    crowded: bool,
    pub(super) stats: Stats,
}

impl Scheduler {
    pub fn new(limits: Limits, memory: Memory) -> Self {
        Self {
            limits,
            memory,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            parked: HashMap::new(),
            ended: Vec::new(),
            free_lanes: (0..limits.lanes).rev().collect(),
            crowded: false,
            stats: Stats::default(),
        }
    }

    pub fn add(&mut self, job: Job) {
        self.waiting.insert(job.id, job);
    }

    pub fn resume(&mut self, id: JobId) {
        self.parked.remove(&id).into_iter().for_each(|job| self.add(job));
    }

    /// Ends a job wherever it is, if it has not ended. Its lane and memory are free at once.
    pub fn end(&mut self, id: JobId, outcome: Result<()>) {
        let job = if let Some(running) = self.running.get_mut(&id) {
            if matches!(outcome, Ok(()) | Err(Error::Cancelled)) {
                running.share_all(&mut self.memory);
            }
            if let (Work::Pin(..), Ok(())) = (&running.job.work, &outcome) {
                running.state.take().into_iter().for_each(|state| self.memory.pin(id, running.fed, state));
            }
            self.vacate(id)
        } else {
            self.waiting.remove(&id).or_else(|| self.parked.remove(&id))
        };
        self.crowded &= job.is_none();
        self.ended.extend(job.map(|job| (job, outcome)));
    }

    /// Frees a snapshot's memory.
    pub fn unpin(&mut self, id: JobId) {
        self.memory.unpin(id);
        self.crowded = false;
    }

    /// Fails the running jobs after a step failed, and forgets all that was booked on the faith of it.
    pub fn fail_running(&mut self, error: &Error) {
        while let Some(&id) = self.running.keys().next() {
            self.end(id, Err(error.clone()));
        }
        self.memory.clear_cache();
        while self.memory.unpin_oldest() {}
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.fail_running(error);
        let jobs =
            std::mem::take(&mut self.waiting).into_values().chain(self.parked.drain().map(|(_, job)| job));
        self.ended.extend(jobs.map(|job| (job, Err(error.clone()))));
    }

    pub fn next(&mut self) -> Next {
        loop {
            self.admit();
            let choice = batch::choose(&self.running, &self.limits);
            if choice.counts.is_empty() {
                return Next::Wait;
            }
            let writes = choice.counts.iter().filter_map(|(id, count)| {
                let Running { state, fed, .. } = &self.running[id];
                Some((state.as_ref()?, *fed..fed + count))
            });
            match self.memory.make_room(&writes.collect::<Vec<_>>()) {
                Room::Enough => {
                    let Self { limits, running, memory, stats, .. } = self;
                    return Next::Run(batch::build(&choice, limits.plan, running, memory, stats));
                }
                Room::Grow(growth) => return Next::Grow(growth),
                // Outputs may end a job, and a job can give way only when all its tokens are known.
                Room::Short if self.running.values().any(|running| running.flying > 0) => return Next::Wait,
                Room::Short => self.relieve(),
            }
        }
    }

    /// The mask for a job's next draw. `None` if it has ended, as it does if its constraint fails.
    pub fn mask(&mut self, id: JobId) -> Option<Option<Arc<[u32]>>> {
        let Work::Write(writer, _) = &mut self.running.get_mut(&id)?.job.work else { return None };
        writer.mask().map_err(|error| self.end(id, Err(error))).ok()
    }

    /// Takes the output of the oldest step in flight.
    pub fn land(&mut self, entries: &[Entry], output: &Output) {
        fn row(rows: &[f32], index: u32, width: u32) -> &[f32] {
            rows.chunks(width.max(1) as usize).nth(index as usize).unwrap_or_default()
        }
        let (Limits { vocabulary, hidden_size, .. }, nothing, mut next_row) =
            (self.limits, Drawn::default(), 0);
        for (index, entry) in entries.iter().enumerate() {
            let selected = next_row..next_row + entry.selected;
            next_row = selected.end;
            let rows = selected
                .map(|at| (row(&output.logits, at, vocabulary), row(&output.hidden, at, hidden_size)));
            let drawn = output.drawn.get(index).unwrap_or(&nothing);
            self.deliver(entry.id, |running| running.land(entry.end, drawn, rows));
        }
    }

    /// Lets a job that is still running take an output, and ends it if that completes or fails it.
    pub(super) fn deliver(&mut self, id: JobId, take: impl FnOnce(&mut Running) -> Result<bool>) {
        let Some(running) = self.running.get_mut(&id) else { return };
        let before = running.job.usage.generated_tokens;
        let outcome = take(running);
        self.stats.generated_tokens += u64::from(running.job.usage.generated_tokens - before);
        match outcome {
            Ok(false) => running.slide(&mut self.memory),
            outcome => self.end(id, outcome.map(drop)),
        }
    }

    pub fn stats(&self) -> Stats {
        self.memory.describe(Stats { running: self.running.len(), ..self.stats })
    }

    /// Starts the jobs whose leaders are far enough, and gives lanes to those that wait.
    pub(super) fn admit(&mut self) {
        while let Some(id) = self.ready_follower() {
            self.start(id);
        }
        while !self.waiting.is_empty() {
            if self.crowded && !self.running.values().all(|running| running.job.is_paused()) {
                break;
            }
            if self.free_lanes.is_empty() {
                self.paused().into_iter().for_each(|id| self.preempt(id));
            }
            let Some(lane) = self.free_lanes.pop() else { break };
            let (id, job) = self.waiting.pop_first().expect("the loop's condition");
            let leader = self.find_leader(&job);
            self.running.insert(id, Running::new(job, lane, leader));
            if leader.is_none() {
                self.start(id);
            }
        }
    }

    fn ready_follower(&self) -> Option<JobId> {
        let is_done = |(id, length)| self.running.get(&id).is_none_or(|leader| leader.fed >= length);
        self.running.values().find(|running| running.leader.is_some_and(is_done)).map(|r| r.job.id)
    }

    fn start(&mut self, id: JobId) {
        let running = self.running.get_mut(&id).expect("only a running job starts");
        running.start(&mut self.memory);
        // Only a snapshot can be found whole.
        if running.fed == running.job.length() {
            self.end(id, Ok(()));
        }
    }

    /// A running job that has yet to evaluate a page or more of what `job` needs, and how much of it.
    fn find_leader(&mut self, job: &Job) -> Option<(JobId, u32)> {
        let mut best = None;
        for (&id, other) in self.running.iter().filter(|(_, other)| job.cached && other.job.cached) {
            let least = best.map_or(0, |(_, length)| length).max(other.fed) + PAGE_TOKENS;
            if other.job.length() >= least {
                let shared = common_prefix(job.reusable(), &other.job.tokens);
                best = if shared >= least { Some((id, shared)) } else { best };
            }
        }
        let (id, shared) = best?;
        let marks = &mut self.running.get_mut(&id)?.marks;
        let near =
            marks.iter().copied().filter(|mark| (shared - PAGE_TOKENS / 2..=shared).contains(mark)).max();
        marks.extend((near.is_none() && self.memory.needs_checkpoints()).then_some(shared));
        Some((id, near.unwrap_or(shared)))
    }

    /// Frees memory: first from a paused job, then from the youngest, and for a lone job from a snapshot.
    fn relieve(&mut self) {
        let Some(&youngest) = self.running.keys().next_back() else { return };
        if let Some(paused) = self.paused() {
            self.preempt(paused);
        } else if self.running.len() > 1 {
            self.preempt(youngest);
            self.crowded = true;
        } else if !self.memory.unpin_oldest() {
            let tokens = self.running[&youngest].job.tokens.len();
            self.end(youngest, Err(Error::OutOfMemory { tokens }));
        }
    }

    fn paused(&self) -> Option<JobId> {
        self.running
            .values()
            .rfind(|running| running.flying == 0 && running.job.is_paused())
            .map(|r| r.job.id)
    }

    /// Sends a job back to wait. What the cache loses of it meanwhile is evaluated again.
    fn preempt(&mut self, id: JobId) {
        self.running[&id].share_all(&mut self.memory);
        self.stats.preemptions += 1;
        match self.vacate(id) {
            Some(job) if job.is_paused() => drop(self.parked.insert(id, job)),
            job => job.into_iter().for_each(|job| self.add(job)),
        }
    }

    fn vacate(&mut self, id: JobId) -> Option<Job> {
        let Running { job, lane, state, .. } = self.running.remove(&id)?;
        state.into_iter().for_each(|state| self.memory.release(state));
        self.free_lanes.push(lane);
        Some(job)
    }
}
