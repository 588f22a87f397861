//! Speculative decoding. A round drafts some tokens, and the model then takes them all in one pass.
//!
//! From each row it draws just what plain decoding would, and it goes on to the next row only if that
//! was the draft. So a reply is the same with any draft or none. Drafts draw with the same noise, which
//! makes them right as often as their logits allow.

mod lookup;
mod small_model;
mod steps;
mod tuner;

use std::time::Duration;

use web_time::Instant;
use weftline_kernels::{Capacity, MAX_DRAFTS, Output, Step};

pub(super) use self::small_model::SmallModel;
use self::steps::Steps;
use self::tuner::Tuner;
use super::inbox::JobId;
use super::memory::{Growth, Room};
use super::queue::Queue;
use super::schedule::{Limits, Scheduler, Soloist, Stage};
use crate::model::{DSpark, Drafter, Drafting};
use crate::{Error, Result, Speculate};

/// The most tokens that a small model drafts: each costs it a step.
const SMALL_MODEL_DRAFTS: u32 = 7;
/// The tokens that are decoded plainly after a round could not run.
const REST: usize = 64;

enum Source {
    Lookup,
    Model(SmallModel),
    DSpark(DSpark),
}

/// What came of the wish for a round.
pub(super) enum Round {
    /// It ran, or got nearer to running.
    Advanced,
    /// It needs more memory first.
    Grow(Growth),
    /// The reply should take a plain step.
    Declined,
}

pub(super) struct Speculator {
    source: Source,
    steps: Steps,
    longest: u32,
    /// `None` if it always drafts the longest.
    tuner: Option<Tuner>,
    standing: Standing,
}

/// How the latest soloist is faring.
#[derive(Default)]
struct Standing {
    id: Option<JobId>,
    /// Whether a fallback has been counted since its last round.
    has_fallen_back: bool,
    /// The length before which no round is tried.
    resumes: usize,
    /// The latest lookup: how many tokens it searched, and what it found.
    found: (usize, Vec<u32>),
}

impl Standing {
    /// The loop turns several times for each token, and only the first searches.
    fn look_up(&mut self, tokens: &[u32]) -> &[u32] {
        if self.found.0 != tokens.len() {
            self.found = (tokens.len(), lookup::draft(tokens, MAX_DRAFTS));
        }
        &self.found.1
    }
}

impl Speculator {
    /// What a runner needs for rounds, beyond the `plain` steps.
    pub fn capacity(drafting: &Drafting, plain: Capacity) -> Capacity {
        let block = if let Drafter::DSpark(plans, _) = &drafting.drafter { plans.size } else { 1 };
        Capacity {
            rows: plain.rows.max(block).max(MAX_DRAFTS + 1),
            selected: plain.selected.max(MAX_DRAFTS + 1),
            lanes: plain.lanes + 1,
            repeats: plain.repeats.max(block.min(MAX_DRAFTS) - 1),
        }
    }

    pub fn new(
        drafting: &Drafting,
        small_model: Option<SmallModel>,
        when: Speculate,
        limits: &Limits,
        overlaps: bool,
    ) -> Result<Self> {
        let (source, longest) = match (&drafting.drafter, small_model) {
            (Drafter::Lookup, _) => (Source::Lookup, MAX_DRAFTS),
            (Drafter::DSpark(plans, _), _) => (Source::DSpark(*plans), plans.size.min(MAX_DRAFTS)),
            (Drafter::Model(_), Some(model)) => (Source::Model(model), SMALL_MODEL_DRAFTS),
            (Drafter::Model(_), None) => {
                return Err(Error::Invalid("the draft model has not been loaded".into()));
            }
        };
        let steps = Steps { model: limits.plan, rollback: drafting.rollback, lane: limits.lanes };
        let tuner = (when == Speculate::Auto).then(|| Tuner::new(longest, overlaps));
        Ok(Self { source, steps, longest, tuner, standing: Standing::default() })
    }

    /// How many tokens the next round should draft, if there should be one.
    pub fn wish(&mut self, scheduler: &mut Scheduler) -> Option<u32> {
        let soloist = scheduler.soloist()?;
        if self.standing.id != Some(soloist.id) {
            self.standing = Standing { id: Some(soloist.id), ..Standing::default() };
            self.tuner.iter_mut().for_each(Tuner::restart);
        }
        let (tokens, room) = (soloist.tokens, soloist.room);
        let lag = match &self.source {
            _ if tokens.len() < self.standing.resumes => return None,
            Source::Lookup if self.standing.look_up(tokens).is_empty() => return None,
            Source::Model(model) => model.lag(tokens),
            _ => 0,
        };
        let count = self.tuner.as_ref().map_or(Some(self.longest), |tuner| tuner.length(lag, room))?;
        if count == 0 {
            self.fall_back(scheduler, 0);
        }
        (count > 0).then(|| count.min(room))
    }

    /// Runs the round that [`wish`](Self::wish) asked for. No step may be in flight.
    pub async fn round(&mut self, count: u32, scheduler: &mut Scheduler, queue: &mut Queue) -> Result<Round> {
        let start = Instant::now();
        let Some(Soloist { id, tokens, .. }) = scheduler.soloist() else { return Ok(Round::Declined) };
        let (mut drafts, later) = (Vec::new(), tokens.len() + REST);
        let rows = match &mut self.source {
            Source::Lookup => {
                drafts.extend(self.standing.look_up(tokens).iter().copied().take(count as usize));
                drafts.len() as u32 + 1
            }
            Source::DSpark(plans) => plans.size.max(count + 1),
            Source::Model(model) if model.lag(tokens) > 2 * MAX_DRAFTS => {
                let Some((evaluated, time)) = model.catch_up(tokens).await else {
                    return Ok(self.fall_back(scheduler, usize::MAX));
                };
                self.tuner.iter_mut().for_each(|tuner| tuner.caught_up(evaluated, time.as_secs_f64()));
                return Ok(Round::Advanced);
            }
            Source::Model(_) => count + 1,
        };
        match scheduler.make_room(id, rows) {
            Room::Enough => {}
            Room::Grow(growth) => return Ok(Round::Grow(growth)),
            Room::Short => return Ok(self.fall_back(scheduler, later)),
        }
        if let Source::Model(model) = &mut self.source {
            let (tokens, sampler) = scheduler.draft_from(id);
            drafts = model.draft(tokens, sampler.settings().clone(), count).await;
            if drafts.is_empty() {
                return Ok(self.fall_back(scheduler, later));
            }
        }

        let (plans, mut stage) = (self.steps, scheduler.stage(id, rows));
        let (mut steps, input) = match &self.source {
            Source::DSpark(dspark) => {
                let mut steps = plans.draft(dspark, &stage, scheduler.draft_from(id).1, count);
                if stage.draw.is_some() {
                    (steps, plans.proposed(&stage, count))
                } else {
                    steps.extend(dspark.confidence.map(|plan| plans.confidence(plan, &stage, count)));
                    let outputs = run(queue, &mut stage, steps).await?;
                    (Vec::new(), stage.input(steps::drafts(&outputs, count)))
                }
            }
            _ => (Vec::new(), stage.input(drafts)),
        };
        steps.push(plans.verify(&stage, input.clone()));
        let output = run(queue, &mut stage, steps).await?.pop().unwrap_or_default();
        let gained = scheduler.land_round(id, &input, &output);
        // A DSpark draft that was cut for low confidence has cost its time, and counts as rejected.
        let drafted = if matches!(self.source, Source::DSpark(_)) { count } else { input.rows() - 1 };
        let time = start.elapsed().as_secs_f64();
        queue.defer(plans.commit(&stage, gained));

        self.standing.has_fallen_back = false;
        self.tuner.iter_mut().for_each(|tuner| tuner.verified(drafted, gained, time));
        Ok(Round::Advanced)
    }

    /// Takes the time of a step in which one reply decoded `tokens` plainly.
    pub fn stepped(&mut self, tokens: u32, time: Duration) {
        self.tuner.iter_mut().for_each(|tuner| tuner.stepped(tokens, time.as_secs_f64()));
    }

    pub fn small_model(&mut self) -> Option<&mut SmallModel> {
        if let Source::Model(model) = &mut self.source { Some(model) } else { None }
    }

    fn fall_back(&mut self, scheduler: &mut Scheduler, resumes: usize) -> Round {
        if let Standing { id: Some(id), has_fallen_back: false, .. } = self.standing {
            scheduler.fall_back(id);
        }
        (self.standing.has_fallen_back, self.standing.resumes) = (true, resumes);
        Round::Declined
    }
}

/// Submits `steps` at once, after the stage's copies if those are still to be made.
async fn run(queue: &mut Queue, stage: &mut Stage, mut steps: Vec<Step>) -> Result<Vec<Output>> {
    steps[0].copies = std::mem::take(&mut stage.copies);
    Ok(queue.submit(steps).await?)
}
