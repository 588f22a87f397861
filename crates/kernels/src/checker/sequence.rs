//! The rules for one sequence of a step.

use super::Checker;
use crate::error::ensure;
use crate::{
    Draw, Input, MAX_DRAFTS, MAX_SIZE, MAX_STOP_TOKENS, MAX_TOP_K, PAGE_TOKENS, Phase, Pool, Result,
    Sequence, Step,
};

/// What the host knows of a lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lane {
    /// A bound, as the lane may have finished earlier or rejected drafts.
    pub length: u32,
    /// That of its sampler; 0 without one.
    vocabulary: u32,
    has_token: bool,
    /// A bound on its draws since its sampler started. `None` unless that was in a whole step: a finished lane
    /// ignores a later start, and would keep the tokens of another vocabulary.
    draws: Option<u32>,
}

impl Checker {
    pub(super) fn proposal(&self, step: &Step, sequence: &Sequence, lanes: &[Lane]) -> Result<()> {
        let Input::Proposed { lane, count, .. } = sequence.input else { return Ok(()) };
        ensure!(count <= MAX_DRAFTS, Step, "a lane proposes at most {MAX_DRAFTS} tokens, not {count}");
        let apart = (lane as usize) < lanes.len() && step.sequences.iter().all(|other| other.lane != lane);
        ensure!(apart, Step, "the proposing lane {lane} is out of range or in the step");
        let Lane { vocabulary, draws, .. } = lanes[lane as usize];
        ensure!(draws >= Some(count), Step, "lane {lane} has not drawn {count} tokens to propose");
        let fits = vocabulary <= self.plans[step.plan.index()].tokens;
        ensure!(fits, Step, "a proposed token could be beyond the embedding table");
        Ok(())
    }

    pub(super) fn input(&self, step: &Step, sequence: &Sequence, lane: &mut Lane) -> Result<()> {
        let table_rows = self.plans[step.plan.index()].tokens;
        let known = |token: u32| {
            ensure!(token < table_rows, Step, "token {token} is outside the vocabulary of {table_rows}");
            Ok(())
        };
        lane.length = match &sequence.input {
            Input::Tokens { position, ids } => {
                ensure!(!ids.is_empty(), Step, "lane {} has no tokens", sequence.lane);
                ids.iter().copied().try_for_each(known)?;
                position.saturating_add(ids.len() as u32)
            }
            Input::Proposed { position, anchor, count, .. } => {
                known(*anchor)?;
                position.saturating_add(count + 1)
            }
            Input::Drawn => {
                ensure!(lane.has_token, Step, "lane {} has drawn no token", sequence.lane);
                ensure!(
                    lane.vocabulary <= table_rows,
                    Step,
                    "a drawn token could be beyond the embedding table"
                );
                lane.length + step.repeats
            }
        };
        lane.has_token = false;
        ensure!(lane.length <= MAX_SIZE, Step, "a length of {} is over the limit of {MAX_SIZE}", lane.length);

        let select = &sequence.select;
        let ordered = select.is_sorted_by(|a, b| a < b) && select.last() < Some(&sequence.input.rows());
        ensure!(ordered, Step, "the selected rows {select:?} are out of order or range");
        ensure!(sequence.pages.len() == self.program.groups().len(), Step, "each group needs a page table");
        for ((group, _), table) in self.program.groups().zip(&sequence.pages) {
            let (needed, size) = (lane.length.div_ceil(PAGE_TOKENS) as usize, self.size(Pool::Pages(group)));
            ensure!(table.len() >= needed, Step, "{} pages cannot hold {} tokens", table.len(), lane.length);
            ensure!(table.iter().all(|&page| page < size), Step, "a page is beyond the pool of {size}");
        }
        Ok(())
    }

    pub(super) fn draw(&self, step: &Step, sequence: &Sequence, lane: &mut Lane) -> Result<()> {
        if sequence.verify {
            verification(step, sequence)?;
        }
        let Some(draw) = &sequence.draw else { return Ok(()) };
        let plan = &self.program[step.plan];
        let vocabulary = plan.logits.map_or(0, |logits| plan.width(logits));
        let last_row = sequence.input.rows().checked_sub(1);
        ensure!(
            last_row.is_some() && sequence.select.last().copied() == last_row,
            Step,
            "a draw needs the last row"
        );
        if let Draw::Start { sampler, stop } = draw {
            let candidates = sampler.settings().candidates(vocabulary);
            ensure!(
                candidates <= MAX_TOP_K,
                Step,
                "a draw ranks at most {MAX_TOP_K} tokens, not {candidates}"
            );
            ensure!(stop.len() <= MAX_STOP_TOKENS, Step, "a lane has at most {MAX_STOP_TOKENS} stop tokens");
            ensure!(
                sequence.input != Input::Drawn || step.phase == Phase::Sample,
                Step,
                "a new sampler needs tokens"
            );
            lane.vocabulary = sampler.vocabulary();
            lane.draws = (step.phase == Phase::Whole).then_some(0);
        }
        ensure!(
            lane.vocabulary == vocabulary,
            Step,
            "lane {} has no sampler for {vocabulary} tokens",
            sequence.lane
        );
        lane.has_token = true;
        let most = if sequence.verify { sequence.input.rows() } else { step.repeats };
        lane.draws = lane.draws.map(|draws| draws.saturating_add(most));
        Ok(())
    }
}

fn verification(step: &Step, sequence: &Sequence) -> Result<()> {
    let draws = step.phase == Phase::Whole && sequence.draw.is_some() && sequence.mask.is_none();
    ensure!(draws, Step, "verifying needs a draw without a mask in a whole step");
    ensure!(sequence.input != Input::Drawn, Step, "a drawn token has no drafts to verify");
    let drafts = sequence.input.rows() - 1;
    ensure!(drafts <= MAX_DRAFTS, Step, "a step verifies at most {MAX_DRAFTS} drafts, not {drafts}");
    ensure!(sequence.select.len() as u32 > drafts, Step, "verifying needs every row selected");
    Ok(())
}
