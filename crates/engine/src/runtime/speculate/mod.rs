//! Speculative decoding. A round drafts some tokens, and the target model verifies them all in one pass.
//!
//! Draft verification samples from each row exactly what plain decoding would, and goes on to the next row
//! only if the sample equals the draft. So a reply is the same with any draft or none. A draft model samples
//! with the same Gumbel noise as the target, which makes it right as often as its logits allow.

mod draft_model;
mod lookup;
mod steps;
mod tuner;

use std::time::Duration;

use web_time::Instant;
use weftline_kernels::{Capacity, MAX_DRAFTS, Output, Step};

pub(super) use self::draft_model::DraftModel;
use self::steps::RoundSteps;
use self::tuner::Tuner;
use super::inbox::JobId;
use super::kv_cache::{Growth, Room};
use super::schedule::{DraftCandidate, RoundInput, Scheduler, StepLimits};
use super::submitter::Submitter;
use crate::model::{DSpark, Drafter, Drafting};
use crate::{Error, Result, Speculate};

/// The most tokens that a draft model drafts in a round. Each costs it a step.
const MAX_MODEL_DRAFTS: u32 = 7;
/// How many tokens are decoded plainly after a round could not run.
const RETRY_AFTER: usize = 64;

/// Where draft tokens come from.
enum DraftSource {
    PromptLookup,
    Model(DraftModel),
    DSpark(DSpark),
}

/// What came of an attempt to run a round.
pub(super) enum RoundOutcome {
    /// The round ran, or the draft model got nearer to being ready for one.
    Advanced,
    /// The round needs more memory first.
    Grow(Growth),
    /// The reply should take a plain step.
    Declined,
}

pub(super) struct Speculator {
    source: DraftSource,
    steps: RoundSteps,
    max_drafts: u32,
    /// Chooses the draft length. Without it, every draft is as long as it can be.
    tuner: Option<Tuner>,
    state: SpeculationState,
}

/// What is known about the sequence that is speculating.
#[derive(Default)]
struct SpeculationState {
    id: Option<JobId>,
    /// Whether a fallback to plain decoding has been counted since the last round.
    has_fallen_back: bool,
    /// The sequence length before which no round is tried.
    retry_at: usize,
    /// The sequence length at the latest prompt lookup, and the drafts that it found.
    lookup_length: usize,
    lookup_drafts: Vec<u32>,
}

impl SpeculationState {
    /// The drafts of prompt lookup. The loop asks several times for each token, so they are remembered.
    fn look_up(&mut self, tokens: &[u32]) -> &[u32] {
        if self.lookup_length != tokens.len() {
            self.lookup_length = tokens.len();
            self.lookup_drafts = lookup::draft(tokens, MAX_DRAFTS);
        }
        &self.lookup_drafts
    }
}

impl Speculator {
    /// The capacity that a runner needs for both rounds and `plain` steps.
    pub fn capacity(drafting: &Drafting, plain: Capacity) -> Capacity {
        let block = if let Drafter::DSpark(dspark, _) = &drafting.drafter { dspark.block_size } else { 1 };
        Capacity {
            tokens: plain.tokens.max(block).max(MAX_DRAFTS + 1),
            selected: plain.selected.max(MAX_DRAFTS + 1),
            slots: plain.slots + 1,
            decode_steps: plain.decode_steps.max(block.min(MAX_DRAFTS) - 1),
        }
    }

    pub fn new(
        drafting: &Drafting,
        draft_model: Option<DraftModel>,
        when: Speculate,
        limits: &StepLimits,
        overlaps: bool,
    ) -> Result<Self> {
        let (source, max_drafts) = match (&drafting.drafter, draft_model) {
            (Drafter::Lookup, _) => (DraftSource::PromptLookup, MAX_DRAFTS),
            (Drafter::DSpark(dspark, _), _) => {
                (DraftSource::DSpark(*dspark), dspark.block_size.min(MAX_DRAFTS))
            }
            (Drafter::Model(_), Some(model)) => (DraftSource::Model(model), MAX_MODEL_DRAFTS),
            (Drafter::Model(_), None) => {
                return Err(Error::Invalid("the draft model has not been loaded".into()));
            }
        };
        let steps = RoundSteps { rollback: drafting.rollback, spare_slot: limits.slots };
        let tuner = (when == Speculate::Auto).then(|| Tuner::new(max_drafts, overlaps));
        Ok(Self { source, steps, max_drafts, tuner, state: SpeculationState::default() })
    }

    /// How many tokens the next round should draft, or `None` if a plain step is due.
    pub fn draft_length(&mut self, scheduler: &mut Scheduler) -> Option<u32> {
        let DraftCandidate { id, tokens, max_drafts } = scheduler.draft_candidate()?;
        if self.state.id != Some(id) {
            self.state = SpeculationState { id: Some(id), ..SpeculationState::default() };
            if let Some(tuner) = &mut self.tuner {
                tuner.forget_step_time();
            }
        }
        if tokens.len() < self.state.retry_at {
            return None;
        }
        let lag = match &self.source {
            DraftSource::PromptLookup if self.state.look_up(tokens).is_empty() => return None,
            DraftSource::Model(model) => model.lag(tokens),
            _ => 0,
        };
        let length = match &self.tuner {
            Some(tuner) => tuner.draft_length(lag, max_drafts)?,
            None => self.max_drafts,
        };
        if length == 0 {
            self.fall_back(scheduler, 0);
            return None;
        }
        Some(length.min(max_drafts))
    }

    /// Runs one round with the length that [`draft_length`](Self::draft_length) gave. No step may be in flight.
    pub async fn run_round(
        &mut self,
        length: u32,
        scheduler: &mut Scheduler,
        submitter: &mut Submitter,
    ) -> Result<RoundOutcome> {
        let began = Instant::now();
        let Some(DraftCandidate { id, tokens, .. }) = scheduler.draft_candidate() else {
            return Ok(RoundOutcome::Declined);
        };
        let retry_at = tokens.len() + RETRY_AFTER;
        let mut drafts = Vec::new();
        let positions = match &mut self.source {
            DraftSource::PromptLookup => {
                drafts.extend(self.state.look_up(tokens).iter().take(length as usize));
                drafts.len() as u32 + 1
            }
            DraftSource::DSpark(dspark) => dspark.block_size.max(length + 1),
            DraftSource::Model(model) if model.lag(tokens) > 2 * MAX_DRAFTS => {
                let Some((computed, time)) = model.catch_up(tokens).await else {
                    return Ok(self.fall_back(scheduler, usize::MAX));
                };
                if let Some(tuner) = &mut self.tuner {
                    tuner.record_catch_up(computed, time.as_secs_f64());
                }
                return Ok(RoundOutcome::Advanced);
            }
            DraftSource::Model(_) => length + 1,
        };
        match scheduler.make_room_for_round(id, positions) {
            Room::Enough => {}
            Room::Grow(growth) => return Ok(RoundOutcome::Grow(growth)),
            Room::Short => return Ok(self.fall_back(scheduler, retry_at)),
        }
        if let DraftSource::Model(model) = &mut self.source {
            let (tokens, sampler) = scheduler.draft_prompt(id);
            drafts = model.draft(tokens, sampler.settings().clone(), length).await;
            if drafts.is_empty() {
                return Ok(self.fall_back(scheduler, retry_at));
            }
        }

        let mut round = scheduler.begin_round(id, positions);
        let mut steps = Vec::new();
        let input = match &self.source {
            // The drafts stay on the device, and drafting shares a submission with verification.
            DraftSource::DSpark(dspark) if round.sampler.is_some() => {
                let (_, sampler) = scheduler.draft_prompt(id);
                steps = self.steps.dspark_draft(dspark, &round, sampler, length);
                self.steps.drafts_on_device(&round, length)
            }
            // The host samples, so it must know the drafts.
            DraftSource::DSpark(dspark) => {
                let (_, sampler) = scheduler.draft_prompt(id);
                let mut drafting = self.steps.dspark_draft(dspark, &round, sampler, length);
                if let Some(plan) = dspark.confidence {
                    drafting.push(self.steps.dspark_confidence(plan, &round, length));
                }
                let outputs = run(submitter, &mut round, drafting).await?;
                round.input(steps::confident_drafts(&outputs, length))
            }
            _ => round.input(drafts),
        };
        steps.push(self.steps.verify(&round, input.clone()));
        let output = run(submitter, &mut round, steps).await?.pop().unwrap_or_default();
        let gained = scheduler.process_verification(id, &input, &output);
        let seconds = began.elapsed().as_secs_f64();
        submitter.defer(self.steps.commit(&round, gained));

        self.state.has_fallen_back = false;
        if let Some(tuner) = &mut self.tuner {
            // A DSpark draft that was cut for low confidence has cost its time, and counts as rejected.
            let drafted =
                if matches!(self.source, DraftSource::DSpark(_)) { length } else { input.tokens() - 1 };
            tuner.record_round(drafted, gained, seconds);
        }
        Ok(RoundOutcome::Advanced)
    }

    /// Records the time of a step in which one reply decoded `tokens` without drafts.
    pub fn record_plain_step(&mut self, tokens: u32, time: Duration) {
        if let Some(tuner) = &mut self.tuner {
            tuner.record_plain_step(tokens, time.as_secs_f64());
        }
    }

    pub fn draft_model(&mut self) -> Option<&mut DraftModel> {
        if let DraftSource::Model(model) = &mut self.source { Some(model) } else { None }
    }

    /// Decodes plainly until the sequence has `retry_at` tokens.
    fn fall_back(&mut self, scheduler: &mut Scheduler, retry_at: usize) -> RoundOutcome {
        if let Some(id) = self.state.id
            && !self.state.has_fallen_back
        {
            scheduler.record_fallback(id);
        }
        self.state.has_fallen_back = true;
        self.state.retry_at = retry_at;
        RoundOutcome::Declined
    }
}

/// Runs `steps` in one submission, after the round's copies if those are still to be made.
async fn run(submitter: &mut Submitter, round: &mut RoundInput, mut steps: Vec<Step>) -> Result<Vec<Output>> {
    steps[0].copies = std::mem::take(&mut round.copies);
    Ok(submitter.submit(steps).await?)
}
