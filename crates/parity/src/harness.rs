//! Runs one model on the backend under test and on the reference, and compares their outputs.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::block_on;
use weftline_backend_cpu::Reference;
use weftline_kernels::{
    Backend, Capacity, Output, PlanId, Pool, Precision, Program, Runner, Step, StepInput,
};

use crate::model::Model;
use crate::rng::Rng;
use crate::test_round::{Log, Outcome, TestRound, require};
use crate::tolerance::{Tolerance, compare};

/// One model, loaded on the backend under test and on the reference.
pub struct Harness {
    pub program: Arc<Program>,
    /// The plan that the helper methods make steps for. At first it is the model's last plan.
    pub plan: PlanId,
    pub capacity: Capacity,
    pub tolerance: Tolerance,
    pub rng: Rng,
    /// A random token is congruent to its position modulo this period.
    pub period: u32,
    /// The backend under test.
    pub runner: Box<dyn Runner>,
    /// The exact reference, then a reference that quantizes activations, if the backend is allowed to do so.
    references: Vec<Box<dyn Runner>>,
    precision: Precision,
    /// Whether any step so far has multiplied in f16. The errors of such a step persist in KV caches, states and
    /// buffers.
    used_f16: bool,
    log: Rc<RefCell<Log>>,
}

/// Compiles `model` and uploads its weights, in chunks of uneven numbers of rows.
fn load(backend: &dyn Backend, model: &Model, precision: Precision) -> Outcome<Box<dyn Runner>> {
    let mut runner = backend.compile(Arc::new(model.program.clone()), model.capacity, precision)?;
    let mut rng = Rng::new(model.weights.len() as u64);
    for ((id, weight), bytes) in model.program.weights().zip(&model.weights) {
        let row_bytes = weight.row_bytes();
        let mut first = 0;
        while first < weight.rows {
            let rows = (1 + rng.below(weight.rows.min(20_000))).min(weight.rows - first);
            let chunk = &bytes[first as usize * row_bytes..][..rows as usize * row_bytes];
            block_on(runner.upload(id, first, chunk))?;
            first += rows;
        }
    }
    Ok(runner)
}

impl TestRound<'_> {
    /// Loads `model` on the backend and on the references.
    pub fn start(&mut self, model: &Model, precision: Precision, tolerance: Tolerance) -> Outcome<Harness> {
        self.log.borrow_mut().program = [vec![format!("{precision:?} precision")], model.describe()].concat();
        let mut references = vec![load(&Reference::new(), model, Precision::Exact)?];
        let is_quantized = model.program.weights().any(|(_, weight)| weight.format.coding().is_some());
        if precision == Precision::Fast && is_quantized {
            references.push(load(&Reference::rounding_inputs(), model, precision)?);
        }
        Ok(Harness {
            program: Arc::new(model.program.clone()),
            plan: model.plan,
            capacity: model.capacity,
            tolerance,
            rng: self.rng.fork(),
            period: 1,
            runner: load(self.backend, model, precision)?,
            references,
            precision,
            used_f16: false,
            log: self.log.clone(),
        })
    }

    /// Checks a stateless model at each of the round's batch sizes.
    pub fn check_rows(&mut self, model: &Model, precision: Precision, tolerance: Tolerance) -> Outcome {
        let mut harness = self.start(model, precision, tolerance)?;
        for rows in self.row_counts() {
            let step = harness.random_step(rows.min(model.capacity.tokens), 0);
            harness.check(&[step])?;
        }
        Ok(())
    }

    /// Checks a stateless matmul at each of the round's batch sizes, in each precision.
    pub fn check_matmul(&mut self, model: &Model) -> Outcome {
        for precision in self.precisions(Precision::Fast) {
            self.check_rows(model, precision, Tolerance::MATMUL)?;
        }
        Ok(())
    }
}

impl Harness {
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
        for step in steps {
            self.record_step(step)?;
        }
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

    /// Submits `steps` to the backend and the references, and compares what they read back.
    pub fn check(&mut self, steps: &[Step]) -> Outcome<Vec<Output>> {
        let expected = self.run_references(steps)?;
        // Each step is compared with the tolerance that applied when it ran, so the steps are noted again in order.
        let used_f16 = self.used_f16;
        let found = self.run(steps)?;
        self.used_f16 = used_f16;
        for (index, step) in steps.iter().enumerate() {
            self.record_step(step)?;
            let allowed: Vec<_> = expected.iter().map(|outputs| &outputs[index]).collect();
            self.compare(step.plan, &found[index], &allowed)?;
        }
        Ok(found)
    }

    /// Compares each number of `found` with the nearest one among the `allowed` outputs.
    pub fn compare(&self, plan: PlanId, found: &Output, allowed: &[&Output]) -> Outcome {
        let bound = if self.used_f16 { self.tolerance.in_f16 } else { self.tolerance.in_f32 };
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
        require!(found.sampled == *expected, "it sampled {:?}, not {expected:?}", found.sampled);
        Ok(())
    }

    /// Records `step` as the one that a failure would report, and whether the step multiplies in f16.
    fn record_step(&mut self, step: &Step) -> Outcome {
        let sequences = step.sequences.iter().map(|sequence| match &sequence.input {
            StepInput::Tokens { position, ids } => format!("{} tokens at {position}", ids.len()),
            StepInput::Drafted { position, count, .. } => format!("{count} draft tokens after {position}"),
            StepInput::LastSampled => "the last sampled token".into(),
        });
        let sequences = sequences.collect::<Vec<_>>().join(", ");
        let selected = step.selected();
        let mut log = self.log.borrow_mut();
        log.step = format!(
            "[{sequences}], {selected} selected, {:?}, {} decode steps",
            step.phase, step.decode_steps
        );
        if step.exact {
            log.step += ", exact";
        }
        log.kernels = self.runner.explain(step)?;
        if selected > 0 {
            let kernels = log.kernels.clone();
            log.report.kernels.extend(kernels);
        }
        if step.precision(self.precision) == Precision::Fast {
            self.used_f16 |= self.runner.multiplies_in_f16(step)?;
        }
        Ok(())
    }

    /// Returns to the f32 tolerance. Call this when no later step reads the results of the steps so far.
    pub fn reset_tolerance(&mut self) {
        self.used_f16 = false;
    }
}
