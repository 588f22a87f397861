//! A job that has a lane: what it asks of the next step, and what it makes of each output.

use std::ops::Range;

use weftline_kernels::{Draw, Drawn, Input, Sequence, Transfer};

use super::job::{Job, Phase};
use super::marks::marks;
use crate::runtime::inbox::JobId;
use crate::runtime::memory::{Memory, Start, State};
use crate::runtime::work::{Work, Writer};
use crate::{LogProbs, Result, Snapshot};

pub(super) struct Running {
    pub job: Job,
    pub lane: u32,
    /// `None` while it waits for its leader.
    pub state: Option<State>,
    /// A job that is about to evaluate this many of the same tokens.
    pub leader: Option<(JobId, u32)>,
    /// The tokens consumed once every submitted step has run; fewer if the lane stops by itself.
    pub fed: u32,
    /// How many submitted steps it has not seen the output of.
    pub flying: u32,
    /// The lengths at which it keeps a checkpoint.
    pub marks: Vec<u32>,
    lane_status: Lane,
}

/// Where a lane's tokens come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lane {
    /// The host.
    Fed,
    /// Its own sampler.
    Drawing,
    /// It drew an end token, which it will not consume.
    Stopped,
    /// It consumed its last token, and could draw no other.
    Faulted,
}

/// What a job could do in the next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Want {
    /// Consume up to this many tokens from the host.
    Feed(u32),
    /// Consume and draw up to this many tokens on the device.
    Decode(u32),
}

impl Running {
    pub fn new(job: Job, lane: u32, leader: Option<(JobId, u32)>) -> Self {
        Self { job, lane, state: None, leader, fed: 0, flying: 0, marks: Vec::new(), lane_status: Lane::Fed }
    }

    /// Takes as much of its tokens as it can from its snapshot or the cache.
    pub fn start(&mut self, memory: &mut Memory) {
        let job = &mut self.job;
        let Start { state, length, shared } =
            memory.start(job.reusable(), job.snapshot.as_ref().map(Snapshot::id), job.cached);
        if job.cached && memory.needs_checkpoints() {
            self.marks.extend(marks(length, shared, job.length(), &job.boundaries));
        }
        if job.phase == Phase::Queued {
            job.usage.cached_tokens = length;
        }
        (self.state, self.fed, self.leader) = (Some(state), length, None);
    }

    pub fn want(&self) -> Option<Want> {
        if self.state.is_none() || self.job.is_paused() {
            return None;
        }
        let want = match &self.job.work {
            Work::Write(writer, _) if self.lane_status == Lane::Drawing => {
                Want::Decode(writer.limit - self.fed - 1)
            }
            Work::Read(reader, _) if reader.token_by_token => {
                Want::Feed((self.job.length() - self.fed).min(1))
            }
            _ => {
                let stops = self.marks.iter().copied().filter(|&mark| mark > self.fed);
                Want::Feed(stops.fold(self.job.length(), u32::min) - self.fed)
            }
        };
        Some(want).filter(|want| !matches!(want, Want::Feed(0) | Want::Decode(0)))
    }

    /// Whether each of its tokens needs the host, so that repeats for others would starve it.
    pub fn is_stepwise(&self) -> bool {
        self.job.writer().is_some_and(Writer::needs_host) && !self.job.is_paused()
    }

    /// How many of the next `rows` tokens it can feed with at most `room` selected, and how many those select.
    pub fn fit(&self, rows: u32, room: u32) -> (u32, u32) {
        let selected = self.selected(self.fed..self.fed + rows);
        selected.get(room as usize).map_or((rows, selected.len() as u32), |&row| (row, room))
    }

    /// Which of the positions `at` it selects, counted from the first.
    fn selected(&self, at: Range<u32>) -> Vec<u32> {
        match &self.job.work {
            Work::Read(reader, _) => reader.within(at.clone()).iter().map(|row| row - at.start).collect(),
            _ if at.end == self.job.length() && self.job.writer().is_some() => vec![at.end - at.start - 1],
            _ => Vec::new(),
        }
    }

    /// Its part in a step that consumes `count` more tokens. The memory must have room.
    pub fn sequence(&mut self, count: u32, memory: &mut Memory, copies: &mut Vec<Transfer>) -> Sequence {
        let at = self.fed..self.fed + count;
        let state = self.state.as_mut().expect("only a job that has started wants a step");
        let (pages, slot) = memory.write(state, at.clone(), copies);
        let mut sequence = Sequence::new(self.lane, Input::Drawn, pages);
        sequence.slot = slot;
        if self.lane_status == Lane::Drawing {
            (sequence.select, sequence.draw) = (vec![0], Some(Draw::Continue));
        } else {
            let ids = self.job.tokens[at.start as usize..at.end as usize].to_vec();
            (sequence.input, sequence.select) =
                (Input::Tokens { position: at.start, ids }, self.selected(at.clone()));
            let writer = self.job.writer().filter(|writer| at.end == self.job.length() && !writer.on_host);
            sequence.draw = writer.map(|writer| writer.start());
            self.lane_status = if sequence.draw.is_some() { Lane::Drawing } else { Lane::Fed };
        }
        (self.fed, self.flying) = (at.end, self.flying + 1);
        sequence
    }

    /// Shares the `rows` tokens that it was just fed. That walks its whole prefix, so single tokens wait
    /// until it leaves, as do those from which no other sequence could resume.
    pub fn share(&self, rows: u32, memory: &mut Memory) {
        let marked = self.marks.contains(&self.fed);
        let is_useful = marked || (rows > 1 && memory.has_global_pages());
        if let Some(state) = self.state.as_ref().filter(|_| self.job.cached && is_useful) {
            memory.share(&self.job.tokens[..self.fed as usize], state, marked);
        }
    }

    /// The tokens that it is sure to have consumed when all its steps have run.
    fn settled(&self) -> u32 {
        if self.lane_status == Lane::Fed { self.fed } else { self.job.length() - 1 }
    }

    pub fn slide(&mut self, memory: &mut Memory) {
        let settled = self.settled();
        self.state.iter_mut().for_each(|state| memory.slide(state, settled));
    }

    /// Takes the output of a step that ended at `end`: what it drew, and the logits and hidden state of
    /// each row that it selected. Returns whether the job is complete.
    pub fn land<'a>(
        &mut self,
        end: u32,
        drawn: &Drawn,
        mut rows: impl Iterator<Item = (&'a [f32], &'a [f32])>,
    ) -> Result<bool> {
        self.flying -= 1;
        let job = &mut self.job;
        let (is_fed, draws) = (end >= job.length(), job.writer().is_some());
        if job.phase == Phase::Prefill {
            job.channel.0.advance(end);
        }
        if is_fed {
            job.enter(Phase::Decode);
        }
        match &mut job.work {
            Work::Read(reader, _) => rows.try_for_each(|(logits, hidden)| reader.take(logits, hidden))?,
            Work::Write(writer, _) if is_fed && draws => {
                let on_host = rows.next().filter(|_| writer.on_host);
                let on_host = on_host.map(|(logits, _)| writer.draw(&job.tokens, logits)).transpose()?;
                let tokens = on_host.into_iter().chain(drawn.tokens.iter().map(|&id| (id, None)));
                return self.write(tokens, drawn);
            }
            _ => {}
        }
        Ok(is_fed)
    }

    /// Takes the output of a step that verified `drafts`: what the lane drew, or else each row's logits.
    /// Returns whether the job is complete.
    pub fn land_round<'a>(
        &mut self,
        drafts: &[u32],
        drawn: &Drawn,
        logits: impl Iterator<Item = &'a [f32]>,
    ) -> Result<bool> {
        self.job.enter(Phase::Decode);
        let mut is_complete = self.write(drawn.tokens.iter().map(|&id| (id, None)), drawn)?;
        for (row, logits) in logits.enumerate() {
            let Job { work: Work::Write(writer, _), tokens, .. } = &mut self.job else { break };
            let (token, log_probs) = writer.draw(tokens, logits)?;
            is_complete = self.write([(token, log_probs)].into_iter(), drawn)?;
            if is_complete || drafts.get(row) != Some(&token) {
                break;
            }
        }
        (self.fed, self.lane_status) = (self.job.length() - 1, Lane::Fed);
        Ok(is_complete)
    }

    fn write(
        &mut self,
        tokens: impl Iterator<Item = (u32, Option<LogProbs>)>,
        drawn: &Drawn,
    ) -> Result<bool> {
        let Job { work: Work::Write(writer, _), tokens: known, channel, usage, .. } = &mut self.job else {
            return Ok(false);
        };
        let mut events = Vec::new();
        for (id, log_probs) in tokens {
            known.push(id);
            if writer.finish().is_none() {
                events.push(writer.push(id, log_probs)?);
            }
        }
        usage.generated_tokens += events.len() as u32;
        channel.0.send(events);
        let has_stopped = drawn.tokens.last().is_some_and(|last| writer.lane_stops().contains(last));
        self.lane_status = match &drawn.fault {
            // A fault past a stop string does not spoil the reply.
            Some(fault) if writer.finish().is_none() => return Err(fault.clone().into()),
            Some(_) => Lane::Faulted,
            None if has_stopped => Lane::Stopped,
            None => self.lane_status,
        };
        Ok(writer.finish().is_some())
    }

    /// Offers what it has consumed to the cache. Steps in flight cannot change those positions, but they
    /// do move a slot on, by tokens that are not known yet.
    pub fn share_all(&self, memory: &mut Memory) {
        let Some(state) = self.state.as_ref().filter(|_| self.job.cached) else { return };
        let slot_is_settled = match self.lane_status {
            Lane::Fed | Lane::Stopped => true,
            Lane::Drawing => self.flying == 0,
            Lane::Faulted => false,
        };
        let checkpoint = slot_is_settled || !memory.is_recurrent();
        memory.share(&self.job.tokens[..self.settled() as usize], state, checkpoint);
    }
}
