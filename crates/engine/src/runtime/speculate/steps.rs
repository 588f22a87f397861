//! The steps of a round.

use weftline_kernels::{Draw, Input, Output, PlanId, Step};
use weftline_sampling::Sampler;

use crate::model::{DSpark, Rollback};
use crate::runtime::schedule::Stage;

/// Where the host waits for the drafts anyway, it cuts them at the first that is less likely than this.
const LEAST_CONFIDENCE: f32 = 0.2;

/// What every round of a model is made with.
#[derive(Clone, Copy)]
pub struct Steps {
    pub model: PlanId,
    pub rollback: Option<Rollback>,
    /// A lane that no job has, for drafting and committing.
    pub lane: u32,
}

impl Steps {
    /// The model's pass over the anchor and the drafts.
    pub fn verify(&self, stage: &Stage, input: Input) -> Step {
        let mut sequence = stage.sequence(stage.lane, input);
        sequence.select = (0..sequence.input.rows()).collect();
        (sequence.draw, sequence.verify, sequence.slot) =
            (stage.draw.clone(), stage.draw.is_some(), stage.scratch);
        let mut step = Step::new(self.rollback.map_or(self.model, |plans| plans.verify), vec![sequence]);
        step.read_logits = stage.draw.is_none();
        step
    }

    /// Moves the reply's recurrent state past the first `rows` that were verified.
    pub fn commit(&self, stage: &Stage, rows: u32) -> Option<Step> {
        let plans = self.rollback.filter(|_| rows > 0)?;
        Some(Step::new(
            plans.commit,
            vec![stage.sequence(self.lane, stage.input(vec![0; rows as usize - 1]))],
        ))
    }

    /// Leaves `count` drafts in the spare lane.
    pub fn draft(&self, plans: &DSpark, stage: &Stage, sampler: Sampler, count: u32) -> Vec<Step> {
        let block = stage.sequence(self.lane, stage.input(vec![plans.mask; plans.size as usize - 1]));
        let markov = |input, draw, row, repeats| {
            let mut sequence = stage.sequence(self.lane, input);
            (sequence.select, sequence.draw, sequence.buffer_row) = (vec![0], Some(draw), Some(row));
            let mut step = Step::new(plans.markov, vec![sequence]);
            step.repeats = repeats;
            step
        };
        let start = Draw::Start { sampler: sampler.into(), stop: Vec::new() };
        let mut steps = vec![Step::new(plans.block, vec![block]), markov(stage.input([]), start, 0, 1)];
        steps.extend((count > 1).then(|| markov(Input::Drawn, Draw::Continue, 1, count - 1)));
        steps
    }

    /// The anchor and the first `count` drafts in the spare lane.
    pub fn proposed(&self, stage: &Stage, count: u32) -> Input {
        Input::Proposed { position: stage.position, anchor: stage.anchor, lane: self.lane, count }
    }

    /// Reads how likely each of `count` drafts is to be accepted.
    pub fn confidence(&self, plan: PlanId, stage: &Stage, count: u32) -> Step {
        let mut sequence = stage.sequence(stage.lane, self.proposed(stage, count - 1));
        sequence.select = (0..count).collect();
        let mut step = Step::new(plan, vec![sequence]);
        step.read_hidden = true;
        step
    }
}

/// The drafts in the outputs of [`Steps::draft`], cut by those of [`Steps::confidence`] if it followed.
pub fn drafts(outputs: &[Output], count: u32) -> Vec<u32> {
    let drawn = outputs.iter().flat_map(|output| &output.drawn).flat_map(|drawn| &drawn.tokens);
    let mut confidence =
        outputs.iter().flat_map(|output| &output.hidden).map(|logit| 1.0 / (1.0 + (-logit).exp()));
    let count = confidence.position(|chance| chance < LEAST_CONFIDENCE).unwrap_or(count as usize);
    // A lane that failed to draw proposes token 0.
    drawn.copied().chain(std::iter::repeat(0)).take(count).collect()
}
