//! Makes steps the way an engine would, only less kindly: slots, state slots and pages are shuffled, and all memory
//! begins full of poison.

use weftline_kernels::{KvCacheGroup, Output, PAGE_TOKENS, Pool, Sampling, Sequence, Step, StepInput};

use crate::model::{POISON, TOKENS};
use crate::pair::Pair;
use crate::trial::Outcome;

/// A sequence's indices and its length so far.
#[derive(Clone)]
pub struct Strand {
    pub slot: u32,
    pub state_slot: u32,
    pub pages: Vec<Vec<u32>>,
    pub length: u32,
    /// Each group, and a page of poison to stand in for those that its window has left.
    groups: Vec<(KvCacheGroup, u32)>,
}

impl Strand {
    /// Takes `input` at its length, with every row selected. The length is the caller's to update.
    pub fn sequence(&self, input: StepInput) -> Sequence {
        let mut sequence = Sequence::new(self.slot, input, self.pages.clone());
        for (table, &(group, spare)) in sequence.block_tables.iter_mut().zip(&self.groups) {
            let first_seen = group.window.map_or(0, |window| (self.length + 1).saturating_sub(window));
            let passed = table.iter_mut().take((first_seen / PAGE_TOKENS) as usize);
            passed.skip(group.keeps_first_page.into()).for_each(|page| *page = spare);
        }
        (sequence.state_slot, sequence.select) = (self.state_slot, (0..sequence.input.tokens()).collect());
        sequence
    }

    /// Appends `ids`, with every row selected.
    pub fn feed(&mut self, ids: &[u32]) -> Sequence {
        let sequence = self.sequence(StepInput::Tokens { position: self.length, ids: ids.to_vec() });
        self.length += ids.len() as u32;
        sequence
    }

    /// Moves all but its first page that many pages on, as if it had run that much longer. Its windows must
    /// have passed the first page.
    pub fn leap(&mut self, pages: u32) {
        for (table, &(_, spare)) in self.pages.iter_mut().zip(&self.groups) {
            table.splice(1..1, vec![spare; pages as usize]);
        }
        self.length += pages * PAGE_TOKENS;
    }

    /// Continues from the slot's own token. The length is the caller's to update.
    pub fn decode(&self) -> Sequence {
        let mut sequence = self.sequence(StepInput::LastSampled);
        sequence.sampling = Some(Sampling::Continue);
        sequence
    }
}

impl Pair {
    pub fn tokens(&mut self, count: u32) -> Vec<u32> {
        self.tokens_at(0, count)
    }

    fn tokens_at(&mut self, position: u32, count: u32) -> Vec<u32> {
        let period = self.period;
        (position..position + count)
            .map(|at| at % period + period * self.noise.below(TOKENS / period))
            .collect()
    }

    /// A step that reads back all that the plan has.
    pub fn reading(&self, sequences: Vec<Sequence>) -> Step {
        let mut step = Step::new(self.plan, sequences);
        let plan = &self.program[self.plan];
        step.read_hidden = plan.hidden().is_some();
        step.read_logits = plan.logits().is_some();
        step
    }

    /// A step of one sequence in a program without caches or states.
    pub fn loose(&self, ids: Vec<u32>, position: u32) -> Step {
        let mut sequence = Sequence::new(0, StepInput::Tokens { position, ids }, Vec::new());
        sequence.select = (0..sequence.input.tokens()).collect();
        self.reading(vec![sequence])
    }

    pub fn loose_rows(&mut self, rows: u32, position: u32) -> Step {
        let ids = self.tokens(rows);
        self.loose(ids, position)
    }

    /// The pools that the program uses.
    pub fn pools(&self) -> Vec<Pool> {
        let state_slots = (self.program.states().len() > 0).then_some(Pool::StateSlots);
        self.program.kv_cache_groups().map(|(group, _)| Pool::Pages(group)).chain(state_slots).collect()
    }

    /// Reserves and poisons memory, and shares it out among empty sequences that can grow to `lengths`.
    pub fn strands<const N: usize>(&mut self, lengths: [u32; N]) -> Outcome<[Strand; N]> {
        let pages = 1 + lengths.iter().map(|length| length.div_ceil(PAGE_TOKENS)).sum::<u32>();
        for pool in self.pools() {
            self.reserve(pool, if pool == Pool::StateSlots { N as u32 } else { pages })?;
        }
        self.poison(pages, N as u32)?;
        let slots = self.noise.shuffled(self.capacity.slots);
        let state_slots = self.noise.shuffled(N as u32);
        let mut free: Vec<_> = self.program.kv_cache_groups().map(|_| self.noise.shuffled(pages)).collect();
        let groups: Vec<_> =
            self.program.kv_cache_groups().zip(&free).map(|((_, group), free)| (*group, free[0])).collect();
        Ok(std::array::from_fn(|index| {
            let count = lengths[index].div_ceil(PAGE_TOKENS) as usize;
            let pages = free.iter_mut().map(|free| free.split_off(free.len() - count)).collect();
            Strand {
                slot: slots[index],
                state_slot: state_slots[index],
                pages,
                length: 0,
                groups: groups.clone(),
            }
        }))
    }

    /// Runs poison through every page and state slot. Only the backend gets it, as no right answer depends on it.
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
        self.forget_steps();
        Ok(())
    }

    /// Appends `rows` random tokens without reading anything back.
    pub fn fill(&mut self, strand: &mut Strand, rows: u32) -> Outcome {
        for ids in self.tokens_at(strand.length, rows).chunks(self.capacity.tokens as usize) {
            let mut sequence = strand.feed(ids);
            sequence.select.clear();
            self.check(&[Step::new(self.plan, vec![sequence])])?;
        }
        Ok(())
    }

    /// Checks one ragged step, with `rows` random tokens for each strand. A strand with none sits out.
    pub fn advance(&mut self, strands: &mut [Strand], rows: &[u32]) -> Outcome {
        let busy = strands.iter_mut().zip(rows).filter(|(_, rows)| **rows > 0);
        let sequences =
            busy.map(|(strand, &rows)| strand.feed(&self.tokens_at(strand.length, rows))).collect();
        self.check(&[self.reading(sequences)]).map(drop)
    }

    /// Checks that the backend agrees with itself, wherever a prompt is cut.
    pub fn cut_anywhere(&mut self) -> Outcome {
        let chunks =
            [1..4, 17..40, 1..2, 2..17, 33..100].map(|rows| rows.start + self.noise.below(rows.len() as u32));
        let ids = self.tokens(chunks.iter().sum());
        let [mut whole, mut cut] = self.strands([ids.len() as u32; 2])?;
        let expected = self.check(&[self.reading(vec![whole.feed(&ids)])])?.remove(0);
        let steps =
            chunks.map(|rows| self.reading(vec![cut.feed(&ids[cut.length as usize..][..rows as usize])]));
        let mut joined = Output { sampled: expected.sampled.clone(), ..Output::default() };
        for output in self.run(&steps)? {
            joined.hidden.extend(output.hidden);
            joined.logits.extend(output.logits);
        }
        self.compare(self.plan, &joined, &[&expected])
    }

    /// Checks a short life of four sequences, the first of which begins `depth` deep. The last sits out from
    /// the first step to the last, so it notices a write that strays into its pages or its state slot.
    pub fn converse(&mut self, depth: u32, [_, few, some, many]: [u32; 4]) -> Outcome {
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
        let length = |strand: usize| script.iter().map(|rows| rows[strand]).sum::<u32>();
        let mut strands = self.strands([depth + length(0), length(1), length(2), length(3)])?;
        let (early, late) = script.split_at(4);
        early.iter().try_for_each(|rows| self.advance(&mut strands, rows))?;
        self.fill(&mut strands[0], depth)?;
        late.iter().try_for_each(|rows| self.advance(&mut strands, rows))
    }
}
