use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::error::ensure;
use crate::{
    Capacity, Draw, Input, MAX_SIZE, MAX_STOP_TOKENS, MAX_TOP_K, Op, PAGE_TOKENS, Phase, PlanId, Pool,
    Program, Result, Sequence, Step, WeightId,
};

/// Holds a runner's callers to the rules of the seam, so that its kernels need check no index.
#[derive(Debug)]
pub struct Checker {
    program: Arc<Program>,
    capacity: Capacity,
    /// For each plan, the rows of its smallest embedding table, and whether it can draw.
    plans: Vec<(u32, bool)>,
    uploaded_rows: Vec<u32>,
    pools: HashMap<Pool, u32>,
    progress: Progress,
}

/// What the host knows of the steps so far.
#[derive(Clone, Debug)]
struct Progress {
    lanes: Vec<Lane>,
    /// The plan, lanes and selections of the last step, if that kept its logits.
    forward: Option<(PlanId, Vec<Selection>)>,
}

/// A lane and its selected rows.
type Selection = (u32, Vec<u32>);

#[derive(Clone, Copy, Debug, Default)]
struct Lane {
    /// A bound, as the lane may have finished earlier.
    length: u32,
    /// That of its sampler; 0 without one.
    vocabulary: u32,
    has_token: bool,
}

impl Checker {
    /// For a runner with no weights yet, and empty pools.
    pub fn new(program: Arc<Program>, capacity: Capacity) -> Result<Self> {
        let Capacity { rows, selected, lanes, repeats } = capacity;
        let sane = [rows, selected, lanes, repeats].iter().all(|count| (1..=32_768).contains(count));
        ensure!(sane, Shape, "every count of {capacity:?} must be from 1 to 32768");
        let facts = |plan: &crate::Plan| {
            let table_rows =
                |op: &Op| if let Op::Embed { table } = op { program[*table].rows } else { u32::MAX };
            let draws = plan.ops.iter().any(|op| matches!(op, Op::Sample { .. }));
            (plan.ops.iter().map(table_rows).min().unwrap_or(u32::MAX), draws)
        };
        let uploaded_rows = vec![0; program.weights().len()];
        let plans = program.plans().map(|(_, plan)| facts(plan)).collect();
        Ok(Self {
            plans,
            uploaded_rows,
            pools: HashMap::new(),
            progress: Progress { lanes: vec![Lane::default(); lanes as usize], forward: None },
            program,
            capacity,
        })
    }

    /// Admits an upload of `bytes`, and returns how many rows it has.
    pub fn upload(&mut self, id: WeightId, first_row: u32, bytes: usize) -> Result<u32> {
        ensure!(id.index() < self.uploaded_rows.len(), Step, "{id:?} belongs to another program");
        let (weight, done) = (&self.program[id], &mut self.uploaded_rows[id.index()]);
        let (name, rows) = (&weight.name, bytes / weight.row_bytes());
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

    /// The pages or slots in `pool`.
    pub fn size(&self, pool: Pool) -> u32 {
        self.pools.get(&pool).copied().unwrap_or(0)
    }

    /// Records that `pool` has grown.
    pub fn grown(&mut self, pool: Pool, size: u32) {
        self.pools.insert(pool, size.max(self.size(pool)));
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

    fn step(&self, step: &Step, progress: &mut Progress) -> Result<u32> {
        let (plan, capacity, outputs) = (self.program.plan(step.plan)?, self.capacity, step.outputs());
        ensure!(step.rows() <= capacity.rows, Step, "{} rows exceed {capacity:?}", step.rows());
        ensure!(
            step.selected() <= capacity.selected,
            Step,
            "{} selected rows exceed {capacity:?}",
            step.selected()
        );
        ensure!(
            (1..=capacity.repeats).contains(&step.repeats),
            Step,
            "{} repeats exceed {capacity:?}",
            step.repeats
        );
        ensure!(!outputs.hidden || plan.hidden.is_some(), Step, "the plan has no hidden states");
        ensure!(!outputs.logits || plan.logits.is_some(), Step, "the plan has no logits");
        ensure!(!outputs.tokens || self.plans[step.plan.index()].1, Step, "the plan cannot draw");
        let reads = step.read_hidden || step.read_logits;
        let feeds_itself = |s: &Sequence| s.input == Input::Drawn && s.draw.is_some() && s.mask.is_none();
        let repeatable = step.phase == Phase::Whole && !reads && step.sequences.iter().all(feeds_itself);
        ensure!(step.repeats == 1 || repeatable, Step, "only plain decoding can repeat");

        let batch = || (step.plan, step.sequences.iter().map(|s| (s.lane, s.select.clone())).collect());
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

        let (mut lanes, mut slots, mut depth) = (HashSet::new(), HashSet::new(), 0);
        for sequence in &step.sequences {
            let Sequence { lane, slot, .. } = *sequence;
            ensure!(
                lane < capacity.lanes && lanes.insert(lane),
                Step,
                "lane {lane} is out of range or used twice"
            );
            let own_slot =
                self.program.states().len() == 0 || (slot < self.size(Pool::Slots) && slots.insert(slot));
            ensure!(own_slot, Step, "slot {slot} is out of range or used twice");
            let lane = &mut progress.lanes[lane as usize];
            if step.phase != Phase::Sample {
                self.input(step, sequence, lane)?;
            }
            self.draw(step, sequence, lane)?;
            depth = depth.max(lane.length);
        }
        Ok(depth)
    }

    fn input(&self, step: &Step, sequence: &Sequence, lane: &mut Lane) -> Result<()> {
        let table_rows = self.plans[step.plan.index()].0;
        lane.length = match &sequence.input {
            Input::Tokens { position, ids } => {
                ensure!(!ids.is_empty(), Step, "lane {} has no tokens", sequence.lane);
                let largest = ids.iter().max().copied().unwrap_or(0);
                ensure!(
                    largest < table_rows,
                    Step,
                    "token {largest} is outside the vocabulary of {table_rows}"
                );
                position.saturating_add(ids.len() as u32)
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

    fn draw(&self, step: &Step, sequence: &Sequence, lane: &mut Lane) -> Result<()> {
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
        }
        ensure!(
            lane.vocabulary == vocabulary,
            Step,
            "lane {} has no sampler for {vocabulary} tokens",
            sequence.lane
        );
        lane.has_token = true;
        Ok(())
    }
}
