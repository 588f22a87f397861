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
}

/// The memory for one round.
pub(crate) struct Stage {
    pub lane: u32,
    pages: Vec<Vec<u32>>,
    slot: u32,
    /// The reply's last token, which the model has yet to consume, and its position.
    pub anchor: u32,
    pub position: u32,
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

    /// A sequence in the reply's pages and slot.
    pub fn sequence(&self, lane: u32, input: Input) -> Sequence {
        let mut sequence = Sequence::new(lane, input, self.pages.clone());
        sequence.slot = self.slot;
        sequence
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
        is_ready.then_some(Soloist { id: job.id, tokens: &job.tokens, room })
    }

    /// A soloist's tokens, and what a draft should draw with so that it draws what the reply will.
    pub fn draft_from(&self, id: JobId) -> (&[u32], Sampler) {
        let job = &self.running[&id].job;
        (&job.tokens, job.writer().expect("a soloist has tokens left to draw").draft_sampler())
    }

    /// Makes room for a round that writes up to `rows` positions.
    pub fn make_room(&mut self, id: JobId, rows: u32) -> Room {
        let (running, spare) = (&self.running[&id], self.memory.empty_state());
        let state = running.state.as_ref().expect("a soloist has started");
        self.memory.make_room(&[(state, running.fed..running.fed + rows), (&spare, 0..0)])
    }

    /// Takes the memory that [`make_room`](Self::make_room) found. No step may be in flight, and the round
    /// must then run, since its copies count as made.
    pub fn stage(&mut self, id: JobId, rows: u32) -> Stage {
        let running = self.running.get_mut(&id).expect("a soloist is running");
        let (job, position) = (&running.job, running.fed);
        let (state, mut spare) =
            (running.state.as_mut().expect("a soloist has started"), self.memory.empty_state());
        let mut copies = Vec::new();
        let (pages, slot) = self.memory.write(state, position..position + rows, &mut copies);
        // Steps run in order, so whoever gets the spare slot next cannot disturb this round.
        let (_, scratch) = self.memory.write(&mut spare, 0..0, &mut copies);
        self.memory.release(spare);
        copies.extend(self.memory.is_recurrent().then_some(Transfer {
            pool: Pool::Slots,
            from: slot,
            to: scratch,
        }));

        let anchor = job.tokens[position as usize];
        let draw = job.writer().filter(|writer| !writer.needs_host()).map(|writer| writer.start());
        self.stats.steps += 1;
        Stage { lane: running.lane, pages, slot, anchor, position, draw, copies, scratch }
    }

    /// Takes the output of the step that verified `input`, and returns how many tokens the reply gained.
    pub fn land_round(&mut self, id: JobId, input: &Input, output: &Output) -> u32 {
        // Drafts that stayed on the device were judged there too.
        let drafts = if let Input::Tokens { ids, .. } = input { &ids[1..] } else { &[] };
        let (vocabulary, nothing, mut gained) = (self.limits.vocabulary as usize, Drawn::default(), 0);
        let mut round =
            Speculation { rounds: 1, drafted: (input.rows() - 1).into(), ..Speculation::default() };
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
