//! The rules for one sequence of a step.

use super::Checker;
use crate::error::ensure;
use crate::{
    MAX_DRAFTS, MAX_SIZE, MAX_STOP_TOKENS, MAX_TOP_K, PAGE_TOKENS, Phase, Pool, Result, Sampling, Sequence,
    Step, StepInput,
};

/// What the host knows of a slot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slot {
    /// A bound, as the slot may have finished earlier or rejected drafts.
    pub length: u32,
    /// That of its sampler; 0 without one.
    vocabulary: u32,
    has_token: bool,
    /// A bound on its draws since its sampler started. `None` unless that was in a whole step: a finished slot
    /// ignores a later start, and would keep the tokens of another vocabulary.
    draws: Option<u32>,
}

impl Checker {
    pub(super) fn proposal(&self, step: &Step, sequence: &Sequence, slots: &[Slot]) -> Result<()> {
        let StepInput::Drafted { slot, count, .. } = sequence.input else { return Ok(()) };
        ensure!(count <= MAX_DRAFTS, Step, "a slot proposes at most {MAX_DRAFTS} tokens, not {count}");
        let apart = (slot as usize) < slots.len() && step.sequences.iter().all(|other| other.slot != slot);
        ensure!(apart, Step, "the proposing slot {slot} is out of range or in the step");
        let Slot { vocabulary, draws, .. } = slots[slot as usize];
        ensure!(draws >= Some(count), Step, "slot {slot} has not drawn {count} tokens to propose");
        let fits = vocabulary <= self.plans[step.plan.index()].tokens;
        ensure!(fits, Step, "a proposed token could be beyond the embedding table");
        Ok(())
    }

    pub(super) fn input(&self, step: &Step, sequence: &Sequence, slot: &mut Slot) -> Result<()> {
        let table_rows = self.plans[step.plan.index()].tokens;
        let known = |token: u32| {
            ensure!(token < table_rows, Step, "token {token} is outside the vocabulary of {table_rows}");
            Ok(())
        };
        slot.length = match &sequence.input {
            StepInput::Tokens { position, ids } => {
                ensure!(!ids.is_empty(), Step, "slot {} has no tokens", sequence.slot);
                ids.iter().copied().try_for_each(known)?;
                position.saturating_add(ids.len() as u32)
            }
            StepInput::Drafted { position, anchor, count, .. } => {
                known(*anchor)?;
                position.saturating_add(count + 1)
            }
            StepInput::LastSampled => {
                ensure!(slot.has_token, Step, "slot {} has drawn no token", sequence.slot);
                ensure!(
                    slot.vocabulary <= table_rows,
                    Step,
                    "a drawn token could be beyond the embedding table"
                );
                slot.length + step.decode_steps
            }
        };
        slot.has_token = false;
        ensure!(slot.length <= MAX_SIZE, Step, "a length of {} is over the limit of {MAX_SIZE}", slot.length);

        let select = &sequence.select;
        let ordered = select.is_sorted_by(|a, b| a < b) && select.last() < Some(&sequence.input.tokens());
        ensure!(ordered, Step, "the selected rows {select:?} are out of order or range");
        ensure!(
            sequence.block_tables.len() == self.program.kv_cache_groups().len(),
            Step,
            "each group needs a page table"
        );
        for ((group, _), table) in self.program.kv_cache_groups().zip(&sequence.block_tables) {
            let needed = slot.length.div_ceil(PAGE_TOKENS) as usize;
            let size = self.size(Pool::Pages(group));
            ensure!(table.len() >= needed, Step, "{} pages cannot hold {} tokens", table.len(), slot.length);
            ensure!(table.iter().all(|&page| page < size), Step, "a page is beyond the pool of {size}");
        }
        Ok(())
    }

    pub(super) fn draw(&self, step: &Step, sequence: &Sequence, slot: &mut Slot) -> Result<()> {
        if sequence.verify {
            verification(step, sequence)?;
        }
        let Some(sampling) = &sequence.sampling else { return Ok(()) };
        let plan = &self.program[step.plan];
        let vocabulary = plan.logits.map_or(0, |logits| plan.width(logits));
        let last_row = sequence.input.tokens().checked_sub(1);
        ensure!(
            last_row.is_some() && sequence.select.last().copied() == last_row,
            Step,
            "a draw needs the last row"
        );
        if let Sampling::Start { sampler, stop } = sampling {
            let candidates = sampler.settings().candidates(vocabulary);
            ensure!(
                candidates <= MAX_TOP_K,
                Step,
                "a draw ranks at most {MAX_TOP_K} tokens, not {candidates}"
            );
            ensure!(stop.len() <= MAX_STOP_TOKENS, Step, "a slot has at most {MAX_STOP_TOKENS} stop tokens");
            ensure!(
                sequence.input != StepInput::LastSampled || step.phase == Phase::Sample,
                Step,
                "a new sampler needs tokens"
            );
            slot.vocabulary = sampler.vocabulary();
            slot.draws = (step.phase == Phase::Whole).then_some(0);
        }
        ensure!(
            slot.vocabulary == vocabulary,
            Step,
            "slot {} has no sampler for {vocabulary} tokens",
            sequence.slot
        );
        slot.has_token = true;
        let most = if sequence.verify { sequence.input.tokens() } else { step.decode_steps };
        slot.draws = slot.draws.map(|draws| draws.saturating_add(most));
        Ok(())
    }
}

fn verification(step: &Step, sequence: &Sequence) -> Result<()> {
    let draws = step.phase == Phase::Whole && sequence.sampling.is_some() && sequence.mask.is_none();
    ensure!(draws, Step, "verifying needs a draw without a mask in a whole step");
    ensure!(sequence.input != StepInput::LastSampled, Step, "a drawn token has no drafts to verify");
    let drafts = sequence.input.tokens() - 1;
    ensure!(drafts <= MAX_DRAFTS, Step, "a step verifies at most {MAX_DRAFTS} drafts, not {drafts}");
    ensure!(sequence.select.len() as u32 > drafts, Step, "verifying needs every row selected");
    Ok(())
}
