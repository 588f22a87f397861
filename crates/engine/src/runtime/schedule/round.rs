//! The scheduler's part in speculation: a reply that runs alone takes several tokens from one step.

use weftline_kernels::{Draw, Drawn, Input, Output, Pool, Sequence, Transfer};
use weftline_sampling::Sampler;

use super::Scheduler;
use super::job::Phase;
use crate::Speculation;
use crate::runtime::inbox::JobId;
use crate::runtime::memory::Room;

/// A reply that has the device to itself.
pub(crate) struct Soloist<'a> {
    pub id: JobId,
    /// Those known so far. The last is the anchor, unless steps are in flight.
    pub tokens: &'a [u32],
    /// The most drafts that its limit leaves room for.
    pub room: u32,
    pub sampler: Sampler,
}

/// The memory for one round.
pub(crate) struct Stage {
    /// The reply's lane, pages and slot, with its anchor as input.
    pub sequence: Sequence,
    pub position: u32,
    pub anchor: u32,
    /// The reply's sampler, unless the host must draw.
    pub draw: Option<Draw>,
    /// To be made before the round's first step.
    pub copies: Vec<Transfer>,
    /// A copy of its slot, which verification may spoil.
    pub scratch: u32,
}

impl Stage {
    /// The anchor, and then `more`.
    pub fn input(&self, more: impl IntoIterator<Item = u32>) -> Input {
        Input::Tokens { position: self.position, ids: [self.anchor].into_iter().chain(more).collect() }
    }
}

impl Scheduler {
    /// The one job that is not paused, if it has been given its whole prompt and can use a draft.
    pub fn soloist(&mut self) -> Option<Soloist<'_>> {
        self.admit();
        let mut active = self.running.values().filter(|running| !running.job.is_paused());
        let running = active.next().filter(|_| active.next().is_none())?;
        let (job, writer) = (&running.job, running.job.writer()?);
        let awaits_next = job.phase == Phase::Decode && running.fed + 1 == job.length();
        let room = writer.limit - job.length() - 1;
        let is_ready = running.state.is_some() && (awaits_next || running.fed >= job.length()) && room > 0;
        is_ready.then(|| Soloist { id: job.id, tokens: &job.tokens, room, sampler: writer.draft_sampler() })
    }

    /// Takes the memory for a round that writes `rows` positions, or says why it cannot. No step may be in flight.
    pub fn stage(&mut self, id: JobId, rows: u32) -> Result<Stage, Room> {
        let running = self.running.get_mut(&id).expect("a soloist is running");
        let (job, position) = (&running.job, running.fed);
        let (state, mut spare) =
            (running.state.as_mut().expect("a soloist has started"), self.memory.empty_state());
        let at = position..position + rows;
        match self.memory.make_room(&[(state, at.clone()), (&spare, 0..0)]) {
            Room::Enough => {}
            other => return Err(other),
        }
        let mut copies = Vec::new();
        let (pages, slot) = self.memory.write(state, at, &mut copies);
        // Steps run in order, so whoever gets the spare slot next cannot disturb this round.
        let (_, scratch) = self.memory.write(&mut spare, 0..0, &mut copies);
        self.memory.release(spare);
        copies.extend(self.memory.is_recurrent().then_some(Transfer {
            pool: Pool::Slots,
            from: slot,
            to: scratch,
        }));

        let anchor = job.tokens[position as usize];
        let mut sequence = Sequence::new(running.lane, Input::Tokens { position, ids: vec![anchor] }, pages);
        sequence.slot = slot;
        let draw = job.writer().filter(|writer| !writer.needs_host()).map(|writer| writer.start());
        self.stats.steps += 1;
        Ok(Stage { sequence, position, anchor, draw, copies, scratch })
    }

    /// Takes the output of the step that verified `drafts`, and returns how many tokens the reply gained.
    pub fn land_round(&mut self, id: JobId, drafts: &[u32], output: &Output) -> u32 {
        let (vocabulary, nothing, mut gained) = (self.limits.vocabulary as usize, Drawn::default(), 0);
        let mut round = Speculation { rounds: 1, drafted: drafts.len() as u64, ..Speculation::default() };
        self.deliver(id, |running| {
            let (before, drawn) = (running.job.length(), output.drawn.first().unwrap_or(&nothing));
            let written = running.job.usage.generated_tokens;
            let outcome = running.land_round(drafts, drawn, output.logits.chunks(vocabulary));
            gained = running.job.length() - before;
            // Tokens past a stop string are consumed, but not part of the reply.
            round.accepted = (running.job.usage.generated_tokens - written).saturating_sub(1).into();
            running.job.usage.speculation += round;
            outcome
        });
        self.stats.speculation += round;
        gained
    }

    /// Records that a reply goes on without drafts.
    pub fn fall_back(&mut self, id: JobId) {
        self.running
            .get_mut(&id)
            .into_iter()
            .for_each(|running| running.job.usage.speculation.fallbacks += 1);
        self.stats.speculation.fallbacks += 1;
    }
}
