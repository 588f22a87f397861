//! Makes steps as an engine would, but under harsher conditions: slots, state slots and KV cache pages are
//! shuffled, and all memory starts out poisoned with NaN and huge values.

use weftline_kernels::{KvCacheGroup, Output, PAGE_TOKENS, Pool, Sampling, Sequence, Step, StepInput};

use crate::harness::Harness;
use crate::model::{POISON, TOKENS};
use crate::test_round::Outcome;

/// A sequence of a test: its slot, state slot and block tables, and its length so far.
#[derive(Clone)]
pub struct TestSequence {
    pub slot: u32,
    pub state_slot: u32,
    pub block_tables: Vec<Vec<u32>>,
    pub length: u32,
    groups: Vec<PoisonedGroup>,
}

/// A KV cache group, with a poisoned page that stands in for the pages that have left the sliding window.
#[derive(Clone, Copy)]
struct PoisonedGroup {
    group: KvCacheGroup,
    poisoned_page: u32,
}

impl TestSequence {
    /// Builds the [`Sequence`] that runs `input` at the current length, with every row selected. The caller must
    /// update the length.
    pub fn sequence(&self, input: StepInput) -> Sequence {
        let mut sequence = Sequence::new(self.slot, input, self.block_tables.clone());
        for (table, &PoisonedGroup { group, poisoned_page }) in
            sequence.block_tables.iter_mut().zip(&self.groups)
        {
            let first_seen = group.window.map_or(0, |window| (self.length + 1).saturating_sub(window));
            let passed = table.iter_mut().take((first_seen / PAGE_TOKENS) as usize);
            for page in passed.skip(group.keeps_first_page.into()) {
                *page = poisoned_page;
            }
        }
        sequence.state_slot = self.state_slot;
        sequence.select = (0..sequence.input.tokens()).collect();
        sequence
    }

    /// Appends `ids`, with every row selected.
    pub fn feed(&mut self, ids: &[u32]) -> Sequence {
        let sequence = self.sequence(StepInput::Tokens { position: self.length, ids: ids.to_vec() });
        self.length += ids.len() as u32;
        sequence
    }

    /// Moves every page but the first `pages` pages further on, as if the sequence had run that much longer. The
    /// sequence's sliding windows must have passed the first page.
    pub fn skip_pages(&mut self, pages: u32) {
        for (table, group) in self.block_tables.iter_mut().zip(&self.groups) {
            table.splice(1..1, vec![group.poisoned_page; pages as usize]);
        }
        self.length += pages * PAGE_TOKENS;
    }

    /// Continues from the token that the slot sampled last. The caller must update the length.
    pub fn decode(&self) -> Sequence {
        let mut sequence = self.sequence(StepInput::LastSampled);
        sequence.sampling = Some(Sampling::Continue);
        sequence
    }
}

impl Harness {
    pub fn tokens(&mut self, count: u32) -> Vec<u32> {
        self.tokens_at(0, count)
    }

    fn tokens_at(&mut self, position: u32, count: u32) -> Vec<u32> {
        let period = self.period;
        (position..position + count)
            .map(|at| at % period + period * self.rng.below(TOKENS / period))
            .collect()
    }

    /// Builds a step that reads back every output that the plan has.
    pub fn step_with_outputs(&self, sequences: Vec<Sequence>) -> Step {
        let mut step = Step::new(self.plan, sequences);
        let plan = &self.program[self.plan];
        step.read_hidden = plan.hidden().is_some();
        step.read_logits = plan.logits().is_some();
        step
    }

    /// Builds a step of one sequence, for a program without KV caches or states.
    pub fn stateless_step(&self, ids: Vec<u32>, position: u32) -> Step {
        let mut sequence = Sequence::new(0, StepInput::Tokens { position, ids }, Vec::new());
        sequence.select = (0..sequence.input.tokens()).collect();
        self.step_with_outputs(vec![sequence])
    }

    pub fn random_step(&mut self, rows: u32, position: u32) -> Step {
        let ids = self.tokens(rows);
        self.stateless_step(ids, position)
    }

    /// The pools that the program uses.
    pub fn pools(&self) -> Vec<Pool> {
        let state_slots = (self.program.states().len() > 0).then_some(Pool::StateSlots);
        self.program.kv_cache_groups().map(|(group, _)| Pool::Pages(group)).chain(state_slots).collect()
    }

    /// Reserves and poisons memory, and divides it among empty sequences that can grow to `lengths`.
    pub fn new_sequences<const N: usize>(&mut self, lengths: [u32; N]) -> Outcome<[TestSequence; N]> {
        let pages = 1 + lengths.iter().map(|length| length.div_ceil(PAGE_TOKENS)).sum::<u32>();
        for pool in self.pools() {
            self.reserve(pool, if pool == Pool::StateSlots { N as u32 } else { pages })?;
        }
        self.poison(pages, N as u32)?;
        let slots = self.rng.shuffled(self.capacity.slots);
        let state_slots = self.rng.shuffled(N as u32);
        let mut free: Vec<_> = self.program.kv_cache_groups().map(|_| self.rng.shuffled(pages)).collect();
        let groups: Vec<_> = self
            .program
            .kv_cache_groups()
            .zip(&free)
            .map(|((_, &group), free)| PoisonedGroup { group, poisoned_page: free[0] })
            .collect();
        Ok(std::array::from_fn(|index| {
            let count = lengths[index].div_ceil(PAGE_TOKENS) as usize;
            let pages = free.iter_mut().map(|free| free.split_off(free.len() - count)).collect();
            TestSequence {
                slot: slots[index],
                state_slot: state_slots[index],
                block_tables: pages,
                length: 0,
                groups: groups.clone(),
            }
        }))
    }

    /// Writes poison to every page and state slot. Only the backend is poisoned, since no correct result depends on
    /// that memory.
    fn poison(&mut self, pages: u32, state_slots: u32) -> Outcome {
        let groups = self.program.kv_cache_groups().len();
        let pages: Vec<_> = (0..if groups == 0 { 1 } else { pages }).collect();
        let sequence = |pages: &[u32], state_slot: u32, rows: u32| {
            let ids = (0..rows).map(|row| POISON[((state_slot + row / 3) % 2) as usize]).collect();
            let input = StepInput::Tokens { position: 0, ids };
            let mut sequence = Sequence::new(0, input, vec![pages.to_vec(); groups]);
            sequence.state_slot = state_slot;
            Step::new(self.plan, vec![sequence])
        };
        let chunks = pages.chunks((self.capacity.tokens / PAGE_TOKENS) as usize);
        let mut steps: Vec<_> =
            chunks.map(|pages| sequence(pages, 0, pages.len() as u32 * PAGE_TOKENS)).collect();
        steps.extend((1..state_slots).map(|state_slot| sequence(&[0], state_slot, 1)));
        self.run(&steps)?;
        self.reset_tolerance();
        Ok(())
    }

    /// Appends `rows` random tokens without reading anything back.
    pub fn fill(&mut self, seq: &mut TestSequence, rows: u32) -> Outcome {
        for ids in self.tokens_at(seq.length, rows).chunks(self.capacity.tokens as usize) {
            let mut sequence = seq.feed(ids);
            sequence.select.clear();
            self.check(&[Step::new(self.plan, vec![sequence])])?;
        }
        Ok(())
    }

    /// Checks one ragged batch, with `rows` random tokens for each sequence. A sequence with 0 tokens is left out.
    pub fn advance(&mut self, seqs: &mut [TestSequence], rows: &[u32]) -> Outcome {
        let busy = seqs.iter_mut().zip(rows).filter(|(_, rows)| **rows > 0);
        let sequences = busy.map(|(seq, &rows)| seq.feed(&self.tokens_at(seq.length, rows))).collect();
        self.check(&[self.step_with_outputs(sequences)]).map(drop)
    }

    /// Checks that a chunked prefill gives the same results as a prefill in one step.
    pub fn check_chunked_prefill(&mut self) -> Outcome {
        let chunks =
            [1..4, 17..40, 1..2, 2..17, 33..100].map(|rows| rows.start + self.rng.below(rows.len() as u32));
        let ids = self.tokens(chunks.iter().sum());
        let [mut whole, mut cut] = self.new_sequences([ids.len() as u32; 2])?;
        let expected = self.check(&[self.step_with_outputs(vec![whole.feed(&ids)])])?.remove(0);
        let steps = chunks
            .map(|rows| self.step_with_outputs(vec![cut.feed(&ids[cut.length as usize..][..rows as usize])]));
        let mut joined = Output { sampled: expected.sampled.clone(), ..Output::default() };
        for output in self.run(&steps)? {
            joined.hidden.extend(output.hidden);
            joined.logits.extend(output.logits);
        }
        self.compare(self.plan, &joined, &[&expected])
    }

    /// Checks a series of prefill, decode and mixed batches over four sequences, the first of which gets a context
    /// of `depth` tokens. The last sequence is idle between the first steps and the final one, so it detects a
    /// stray write into its pages or its state slot.
    pub fn check_mixed_batches(&mut self, depth: u32, [_, few, some, many]: [u32; 4]) -> Outcome {
        let script = [
            [0, 0, 0, 15],
            [0, 0, 0, 16],
            [0, 0, 0, 1],
            [0, 1, 0, 0],
            [1, 0, 0, 0],
            [few, 0, 0, 0],
            [1, 1, 1, 0],
            [0, 0, some, 0],
            [many, 0, 0, 0],
            [1, 30, few, 0],
            [1, 1, 1, 1],
        ];
        let length = |seq: usize| script.iter().map(|rows| rows[seq]).sum::<u32>();
        let mut seqs = self.new_sequences([depth + length(0), length(1), length(2), length(3)])?;
        let (early, late) = script.split_at(4);
        for rows in early {
            self.advance(&mut seqs, rows)?;
        }
        self.fill(&mut seqs[0], depth)?;
        for rows in late {
            self.advance(&mut seqs, rows)?;
        }
        Ok(())
    }
}
