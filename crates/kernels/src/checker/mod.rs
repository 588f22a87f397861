mod sequence;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::error::ensure;
use crate::{Capacity, Op, Phase, Plan, PlanId, Pool, Program, Result, Sequence, Step, StepInput, WeightId};
use sequence::Slot;

/// Holds a runner's callers to the rules of the seam, so that its kernels need check no index.
#[derive(Debug)]
pub struct Checker {
    program: Arc<Program>,
    capacity: Capacity,
    plans: Vec<Limits>,
    uploaded_rows: Vec<u32>,
    pools: HashMap<Pool, u32>,
    progress: Progress,
}

/// What the host knows of the steps so far.
#[derive(Clone, Debug)]
struct Progress {
    slots: Vec<Slot>,
    /// The plan, slots and selections of the last step, if that kept its logits.
    forward: Option<(PlanId, Vec<Selection>)>,
}

/// A slot and its selected rows.
type Selection = (u32, Vec<u32>);

/// What a plan allows. Each count is the least over its ops.
#[derive(Debug)]
struct Limits {
    /// The rows of an embedding table.
    tokens: u32,
    /// The rows of a buffer that it stores to.
    stored: u32,
    /// The rows of a buffer that it loads from.
    loaded: u32,
    draws: bool,
}

impl Limits {
    fn of(program: &Program, plan: &Plan) -> Self {
        let mut limits = Self { tokens: u32::MAX, stored: u32::MAX, loaded: u32::MAX, draws: false };
        for op in &plan.ops {
            match *op {
                Op::Embed { table } => limits.tokens = limits.tokens.min(program[table].rows),
                Op::Store { buffer, .. } => limits.stored = limits.stored.min(program[buffer].rows),
                Op::Load { buffer } => limits.loaded = limits.loaded.min(program[buffer].rows),
                Op::Sample { .. } => limits.draws = true,
                _ => {}
            }
        }
        limits
    }
}

impl Checker {
    /// For a runner with no weights yet, and empty pools.
    pub fn new(program: Arc<Program>, capacity: Capacity) -> Result<Self> {
        let Capacity { tokens: rows, selected, slots, decode_steps } = capacity;
        let sane = [rows, selected, slots, decode_steps].iter().all(|count| (1..=32_768).contains(count));
        ensure!(sane, Shape, "every count of {capacity:?} must be from 1 to 32768");
        let uploaded_rows = vec![0; program.weights().len()];
        let plans = program.plans().map(|(_, plan)| Limits::of(&program, plan)).collect();
        Ok(Self {
            plans,
            uploaded_rows,
            pools: HashMap::new(),
            progress: Progress { slots: vec![Slot::default(); slots as usize], forward: None },
            program,
            capacity,
        })
    }

    /// Admits an upload of `bytes`, and returns how many rows it has.
    pub fn upload(&mut self, id: WeightId, first_row: u32, bytes: usize) -> Result<u32> {
        ensure!(id.index() < self.uploaded_rows.len(), Step, "{id:?} belongs to another program");
        let weight = &self.program[id];
        let done = &mut self.uploaded_rows[id.index()];
        let name = &weight.name;
        let rows = bytes / weight.row_bytes();
        ensure!(
            bytes.is_multiple_of(weight.row_bytes()),
            Step,
            "{bytes} bytes are not whole rows of `{name}`"
        );
        ensure!(first_row == *done, Step, "row {done} of `{name}` is due, not row {first_row}");
        ensure!(rows <= (weight.rows - *done) as usize, Step, "`{name}` has only {} rows", weight.rows);
        *done += rows as u32;
        Ok(rows as u32)
    }

    /// The pages or state slots in `pool`.
    pub fn size(&self, pool: Pool) -> u32 {
        self.pools.get(&pool).copied().unwrap_or(0)
    }

    /// Admits a call to reserve, and returns how many pages or state slots `pool` lacks of `size`. Once they are
    /// there, call [`grown`](Self::grown).
    pub fn reserve(&self, pool: Pool, size: u32) -> Result<u32> {
        let foreign =
            matches!(pool, Pool::Pages(group) if group.index() >= self.program.kv_cache_groups().len());
        ensure!(!foreign, Step, "{pool:?} belongs to another program");
        Ok(size.saturating_sub(self.size(pool)))
    }

    /// Records that `pool` has grown.
    pub fn grown(&mut self, pool: Pool, size: u32) {
        self.pools.insert(pool, size.max(self.size(pool)));
    }

    /// Records that `pool` has been released.
    pub fn released(&mut self, pool: Pool) {
        self.pools.remove(&pool);
    }

    /// Admits all of `steps` or none. For each, it returns a bound on its sequences' lengths at its end.
    pub fn submit(&mut self, steps: &[Step]) -> Result<Vec<u32>> {
        for ((_, weight), &done) in self.program.weights().zip(&self.uploaded_rows) {
            ensure!(done == weight.rows, Step, "`{}` has {done} of its {} rows", weight.name, weight.rows);
        }
        let mut progress = self.progress.clone();
        let depths = steps.iter().map(|step| self.step(step, &mut progress)).collect::<Result<_>>()?;
        self.progress = progress;
        Ok(depths)
    }

    /// The plan of `step`. This is all that must be checked of a step that is only explained.
    pub fn plan(&self, step: &Step) -> Result<&Plan> {
        ensure!(step.plan.index() < self.plans.len(), Step, "{:?} belongs to another program", step.plan);
        Ok(&self.program[step.plan])
    }

    /// Forgets every slot's token and sampler, after admitted steps could not be run.
    pub fn forget_slots(&mut self) {
        self.progress.slots.fill(Slot::default());
        self.progress.forward = None;
    }

    fn step(&self, step: &Step, progress: &mut Progress) -> Result<u32> {
        let plan = self.plan(step)?;
        let capacity = self.capacity;
        let outputs = step.outputs();
        ensure!(step.tokens() <= capacity.tokens, Step, "{} rows exceed {capacity:?}", step.tokens());
        ensure!(
            step.selected() <= capacity.selected,
            Step,
            "{} selected rows exceed {capacity:?}",
            step.selected()
        );
        ensure!(
            (1..=capacity.decode_steps).contains(&step.decode_steps),
            Step,
            "{} repeats exceed {capacity:?}",
            step.decode_steps
        );
        ensure!(!outputs.hidden || plan.hidden.is_some(), Step, "the plan has no hidden states");
        ensure!(!outputs.logits || plan.logits.is_some(), Step, "the plan has no logits");
        ensure!(!outputs.tokens || self.plans[step.plan.index()].draws, Step, "the plan cannot draw");
        let reads = step.read_hidden || step.read_logits;
        let feeds_itself =
            |s: &Sequence| s.input == StepInput::LastSampled && s.sampling.is_some() && s.mask.is_none();
        let repeatable = step.phase == Phase::Whole && !reads && step.sequences.iter().all(feeds_itself);
        ensure!(step.decode_steps == 1 || repeatable, Step, "only plain decoding can repeat");

        let batch = || (step.plan, step.sequences.iter().map(|s| (s.slot, s.select.clone())).collect());
        let forward = progress.forward.take();
        match step.phase {
            Phase::Whole => {}
            Phase::Forward => {
                ensure!(!outputs.tokens, Step, "a forward step cannot draw");
                progress.forward = Some(batch());
            }
            Phase::Sample => {
                ensure!(forward == Some(batch()), Step, "a sample step must follow its forward step");
                ensure!(!reads, Step, "a sample step reads back only tokens");
            }
        }
        for copy in &step.copies {
            let valid = copy.from != copy.to && copy.from.max(copy.to) < self.size(copy.pool);
            ensure!(valid, Step, "{copy:?} does not fit a pool of {}", self.size(copy.pool));
        }

        let mut slots = HashSet::new();
        let mut state_slots = HashSet::new();
        let mut depth = 0;
        for sequence in &step.sequences {
            let Sequence { slot, state_slot, .. } = *sequence;
            ensure!(
                slot < capacity.slots && slots.insert(slot),
                Step,
                "slot {slot} is out of range or used twice"
            );
            let own_slot = self.program.states().len() == 0
                || (state_slot < self.size(Pool::StateSlots) && state_slots.insert(state_slot));
            ensure!(own_slot, Step, "state slot {state_slot} is out of range or used twice");
            if step.phase != Phase::Sample {
                self.proposal(step, sequence, &progress.slots)?;
            }
            let slot = &mut progress.slots[slot as usize];
            if step.phase != Phase::Sample {
                self.input(step, sequence, slot)?;
            }
            self.draw(step, sequence, slot)?;
            depth = depth.max(slot.length);
        }
        if step.phase != Phase::Sample {
            self.buffers(step)?;
        }
        Ok(depth)
    }

    fn buffers(&self, step: &Step) -> Result<()> {
        let Limits { stored, loaded, .. } = self.plans[step.plan.index()];
        ensure!(
            step.tokens() <= stored,
            Step,
            "{} rows cannot be stored in a buffer of {stored}",
            step.tokens()
        );
        let mut own_end = 0;
        for sequence in &step.sequences {
            own_end += sequence.input.tokens();
            let rows = sequence.input.tokens() + step.decode_steps - 1;
            let end = sequence.buffer_row.map_or(own_end, |first| first.saturating_add(rows));
            ensure!(end <= loaded, Step, "row {} cannot be loaded from a buffer of {loaded}", end - 1);
        }
        Ok(())
    }
}
