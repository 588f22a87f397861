//! Programs with random weights, run through the backend interface.

use std::sync::Arc;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId};
use futures_lite::future::block_on;
use weftline_kernels::{
    Backend, Capacity, Format, Op, PAGE_TOKENS, PlanId, Pool, Precision, Program, Result, Runner, Sequence,
    Step, StepInput, Value, WeightId,
};
use weftline_parity::random_weights;

use crate::devices::Device;

const TOKENS: u32 = 64;
const MAX_STEP_TOKENS: u32 = 256;

/// A plan, and the step to time: `rows` tokens after a context of `depth` tokens, with the last token selected.
pub struct Workload {
    pub program: Program,
    pub plan: PlanId,
    pub step: Step,
    depth: u32,
}

impl Workload {
    pub fn new(rows: u32, depth: u32) -> Self {
        let mut program = Program::new();
        let plan = program.add_plan();
        let mut step = tokens(plan, depth, rows);
        step.sequences[0].select = vec![rows - 1];
        Self { program, plan, step, depth }
    }

    pub fn push(&mut self, op: Op) -> Result<Value> {
        self.program.push(self.plan, op)
    }

    pub fn weight(&mut self, format: Format, columns: u32, rows: u32) -> Result<WeightId> {
        self.program.add_weight("random", format, columns, rows)
    }

    pub fn input(&mut self, width: u32) -> Result<Value> {
        let table = self.weight(Format::F32, width, TOKENS)?;
        self.push(Op::Embed { table })
    }

    pub fn linear(&mut self, x: Value, format: Format, outputs: u32) -> Result<Value> {
        let weight = self.weight(format, self.program[self.plan].width(x), outputs)?;
        self.push(Op::MatMul { x, weight, bias: None })
    }

    /// Reads back the last row of `x`, which waits for all of the work.
    pub fn reading(mut self, x: Value) -> Result<Self> {
        let selected = self.push(Op::Select { x })?;
        self.program.set_hidden(self.plan, selected)?;
        self.step.read_hidden = true;
        Ok(self)
    }

    /// Times the step on each device. Nothing is loaded for a benchmark that is filtered out.
    pub fn bench(mut self, group: &mut BenchmarkGroup<WallTime>, devices: &[Device], parameter: &str) {
        let pages: Vec<_> = (0..(self.depth + self.step.tokens()).div_ceil(PAGE_TOKENS)).collect();
        self.step.sequences[0].block_tables = vec![pages; self.program.kv_cache_groups().len()];
        for Device { name, backend } in devices {
            let mut loaded = None;
            group.bench_function(BenchmarkId::new(*name, parameter), |bencher| {
                let runner = loaded.get_or_insert_with(|| self.load(&**backend).expect("the workload loads"));
                bencher.iter(|| {
                    block_on(runner.submit(std::slice::from_ref(&self.step))).expect("the step runs")
                });
            });
        }
    }

    /// Uploads the weights, fills the KV caches, and runs the step once so that its kernels are compiled.
    fn load(&self, backend: &dyn Backend) -> Result<Box<dyn Runner>> {
        let capacity = Capacity { tokens: MAX_STEP_TOKENS, selected: 1, slots: 1, decode_steps: 1 };
        let mut runner = backend.compile(Arc::new(self.program.clone()), capacity, Precision::Fast)?;
        for (id, weight) in self.program.weights() {
            let bytes = random_weights(weight.format, weight.columns, weight.rows, id.index() as u64);
            block_on(runner.upload(id, 0, &bytes))?;
        }
        let pages = &self.step.sequences[0].block_tables;
        for ((group, _), table) in self.program.kv_cache_groups().zip(pages) {
            block_on(runner.reserve(Pool::Pages(group), table.len() as u32))?;
        }
        for position in (0..self.depth).step_by(MAX_STEP_TOKENS as usize) {
            let mut step = tokens(self.plan, position, MAX_STEP_TOKENS.min(self.depth - position));
            step.sequences[0].block_tables = pages.clone();
            block_on(runner.submit(&[step]))?;
        }
        block_on(runner.submit(std::slice::from_ref(&self.step)))?;
        Ok(runner)
    }
}

fn tokens(plan: PlanId, position: u32, rows: u32) -> Step {
    let ids = (position..position + rows).map(|at| at % TOKENS).collect();
    Step::new(plan, vec![Sequence::new(0, StepInput::Tokens { position, ids }, Vec::new())])
}
