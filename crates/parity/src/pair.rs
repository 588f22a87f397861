use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::block_on;
use weftline_backend_cpu::Reference;
use weftline_kernels::{
    Backend, Capacity, Output, PlanId, Pool, Precision, Program, Runner, Step, StepInput,
};

use crate::model::Model;
use crate::noise::Noise;
use crate::tolerance::{Tolerance, compare};
use crate::trial::{Log, Outcome, Trial, require};

/// One model, running on the backend and on the reference side by side.
pub struct Pair {
    pub program: Arc<Program>,
    /// The plan that the helpers make steps for; at first the model's last.
    pub plan: PlanId,
    pub capacity: Capacity,
    pub tolerance: Tolerance,
    pub noise: Noise,
    /// Random tokens equal their positions modulo this.
    pub period: u32,
    pub runner: Box<dyn Runner>,
    /// The exact reference, then the one that rounds inputs if the backend may.
    references: Vec<Box<dyn Runner>>,
    uses_halves: fn(&str) -> bool,
    /// Whether a step so far has multiplied in f16. Its errors live on in caches, states and buffers.
    used_halves: bool,
    log: Rc<RefCell<Log>>,
}

/// Compiles `model` and uploads its weights, in chunks of uneven numbers of rows.
fn load(backend: &dyn Backend, model: &Model, precision: Precision) -> Outcome<Box<dyn Runner>> {
    let mut runner = backend.compile(Arc::new(model.program.clone()), model.capacity, precision)?;
    let mut noise = Noise::new(model.weights.len() as u64);
    for ((id, weight), bytes) in model.program.weights().zip(&model.weights) {
        let row_bytes = weight.row_bytes();
        let mut first = 0;
        while first < weight.rows {
            let rows = (1 + noise.below(weight.rows.min(20_000))).min(weight.rows - first);
            let chunk = &bytes[first as usize * row_bytes..][..rows as usize * row_bytes];
            block_on(runner.upload(id, first, chunk))?;
            first += rows;
        }
    }
    Ok(runner)
}

impl Trial<'_> {
    pub fn start(&mut self, model: &Model, precision: Precision, tolerance: Tolerance) -> Outcome<Pair> {
        self.log.borrow_mut().program = [vec![format!("{precision:?} precision")], model.describe()].concat();
        let mut references = vec![load(&Reference::new(), model, Precision::Exact)?];
        let is_quantized = model.program.weights().any(|(_, weight)| weight.format.coding().is_some());
        if precision == Precision::Fast && is_quantized {
            references.push(load(&Reference::rounding_inputs(), model, precision)?);
        }
        Ok(Pair {
            program: Arc::new(model.program.clone()),
            plan: model.plan,
            capacity: model.capacity,
            tolerance,
            noise: self.noise.fork(),
            period: 1,
            runner: load(self.backend, model, precision)?,
            references,
            uses_halves: if precision == Precision::Fast { self.suite.uses_halves } else { |_| false },
            used_halves: false,
            log: self.log.clone(),
        })
    }

    /// Checks a model without state at each of the round's row counts.
    pub fn check_rows(&mut self, model: &Model, precision: Precision, tolerance: Tolerance) -> Outcome {
        let mut pair = self.start(model, precision, tolerance)?;
        for rows in self.row_counts() {
            let step = pair.loose_rows(rows.min(model.capacity.tokens), 0);
            pair.check(&[step])?;
        }
        Ok(())
    }

    /// Does that for a product, in each precision.
    pub fn check_product(&mut self, model: &Model) -> Outcome {
        let precisions = self.precisions(Precision::Fast);
        precisions.into_iter().try_for_each(|precision| self.check_rows(model, precision, Tolerance::PRODUCT))
    }
}

impl Pair {
    pub fn reserve(&mut self, pool: Pool, size: u32) -> Outcome {
        require!(self.runner.limit(pool) >= size, "{pool:?} is limited to {}", self.runner.limit(pool));
        for runner in self.references.iter_mut().chain([&mut self.runner]) {
            block_on(runner.reserve(pool, size))?;
        }
        Ok(())
    }

    /// Submits `steps` to the backend alone, for the caller to check.
    pub fn run(&mut self, steps: &[Step]) -> Outcome<Vec<Output>> {
        let outputs = block_on(self.runner.submit(steps));
        steps.iter().try_for_each(|step| self.note(step))?;
        let outputs = outputs?;
        require!(outputs.len() == steps.len(), "{} steps gave {} outputs", steps.len(), outputs.len());
        for (step, output) in steps.iter().zip(&outputs) {
            let found = output.sampled.len();
            let sequences = step.sequences.len();
            require!(found == sequences, "{sequences} sequences gave {found} lists of tokens");
        }
        Ok(outputs)
    }

    /// Submits `steps` to the references alone, and gives the outputs of each reference.
    pub fn run_references(&mut self, steps: &[Step]) -> Outcome<Vec<Vec<Output>>> {
        self.references.iter_mut().map(|runner| Ok(block_on(runner.submit(steps))?)).collect()
    }

    /// Submits `steps` to both sides, and compares what they read back.
    pub fn check(&mut self, steps: &[Step]) -> Outcome<Vec<Output>> {
        let expected = self.run_references(steps)?;
        let used_halves = self.used_halves;
        let found = self.run(steps)?;
        self.used_halves = used_halves;
        for (index, step) in steps.iter().enumerate() {
            self.note(step)?;
            let allowed: Vec<_> = expected.iter().map(|outputs| &outputs[index]).collect();
            self.compare(step.plan, &found[index], &allowed)?;
        }
        Ok(found)
    }

    /// Holds `found` against the nearest of `allowed`.
    pub fn compare(&self, plan: PlanId, found: &Output, allowed: &[&Output]) -> Outcome {
        let Tolerance { single, half } = self.tolerance;
        let bound = if self.used_halves { half } else { single };
        let plan = &self.program[plan];
        let hidden: Vec<_> = allowed.iter().map(|output| &output.hidden[..]).collect();
        let logits: Vec<_> = allowed.iter().map(|output| &output.logits[..]).collect();
        for (what, value, found, allowed) in [
            ("hidden", plan.hidden(), &found.hidden, hidden),
            ("logits", plan.logits(), &found.logits, logits),
        ] {
            let width = value.map_or(1, |value| plan.width(value)) as usize;
            let share =
                compare(found, &allowed, width, bound).map_err(|problem| format!("{what}: {problem}"))?;
            let report = &mut self.log.borrow_mut().report;
            report.worst_share = report.worst_share.max(share);
        }
        let expected = &allowed[0].sampled;
        require!(found.sampled == *expected, "it drew {:?}, not {expected:?}", found.sampled);
        Ok(())
    }

    /// Records `step` as the one that a failure is about.
    fn note(&mut self, step: &Step) -> Outcome {
        let sequences = step.sequences.iter().map(|sequence| match &sequence.input {
            StepInput::Tokens { position, ids } => format!("{} rows at {position}", ids.len()),
            StepInput::Drafted { position, count, .. } => format!("{count} proposed tokens after {position}"),
            StepInput::LastSampled => "the drawn token".into(),
        });
        let sequences = sequences.collect::<Vec<_>>().join(", ");
        let selected = step.selected();
        let mut log = self.log.borrow_mut();
        log.step =
            format!("[{sequences}], {selected} selected, {:?}, {} repeats", step.phase, step.decode_steps);
        if step.exact {
            log.step += ", exact";
        }
        log.kernels = self.runner.explain(step)?;
        if selected > 0 {
            let kernels = log.kernels.clone();
            log.report.kernels.extend(kernels);
        }
        self.used_halves |= !step.exact && log.kernels.iter().any(|line| (self.uses_halves)(line));
        Ok(())
    }

    /// Forgets the steps so far, whose results no later step reads.
    pub fn forget_steps(&mut self) {
        self.used_halves = false;
    }
}
