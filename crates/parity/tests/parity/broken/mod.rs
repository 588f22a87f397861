//! Tests that the suite can fail: it passes the reference, and catches the reference with one injected fault.

mod basics;
mod caches;
mod speculation;

use std::sync::Arc;

use weftline_backend_cpu::Reference;
use weftline_kernels::{
    Backend, BoxFuture, Capacity, Device, KvCache, Op, Output, Pending, Pool, Precision, Program, Result,
    Runner, Sequence, Step, WeightId,
};
use weftline_parity::Suite;

/// Hooks that alter the inputs and outputs of a reference backend.
#[derive(Clone, Copy)]
struct Fault {
    cache: fn(&mut KvCache),
    op: fn(&mut Op),
    step: fn(&mut Step),
    sequence: fn(&mut Sequence),
    output: fn(&mut Output),
    rounds_inputs: bool,
}

const NONE: Fault =
    Fault { cache: |_| {}, op: |_| {}, step: |_| {}, sequence: |_| {}, output: |_| {}, rounds_inputs: false };

/// A copy of `program`, with the same ids, whose KV caches and ops have been altered by `fault`.
fn rewritten(program: &Program, fault: Fault) -> Result<Program> {
    let mut copy = Program::new();
    for (_, weight) in program.weights() {
        copy.add_weight(&weight.name, weight.format, weight.columns, weight.rows)?;
    }
    for (_, group) in program.kv_cache_groups() {
        copy.add_kv_cache_group(group.window)?;
    }
    for (_, &size) in program.states() {
        copy.add_state(size)?;
    }
    for (_, buffer) in program.buffers() {
        copy.add_buffer(buffer.width, buffer.rows)?;
    }
    for mut cache in program.kv_caches().map(|(_, cache)| *cache) {
        (fault.cache)(&mut cache);
        copy.add_kv_cache(cache.group, cache.heads, cache.head_size, cache.encoding)?;
    }
    for (_, plan) in program.plans() {
        let id = copy.add_plan();
        for (value, mut op) in plan.ops().map(|(value, op)| (value, op.clone())) {
            (fault.op)(&mut op);
            copy.push(id, op)?;
            if plan.hidden() == Some(value) {
                copy.set_hidden(id, value)?;
            }
            if plan.logits() == Some(value) {
                copy.set_logits(id, value)?;
            }
        }
    }
    Ok(copy)
}

struct Broken {
    fault: Fault,
    device: Device,
}

impl Backend for Broken {
    fn device(&self) -> &Device {
        &self.device
    }

    fn compile(&self, program: Arc<Program>, capacity: Capacity, _: Precision) -> Result<Box<dyn Runner>> {
        let reference =
            if self.fault.rounds_inputs { Reference::rounding_inputs() } else { Reference::new() };
        let program = Arc::new(rewritten(&program, self.fault)?);
        let inner = reference.compile(program, capacity, Precision::Fast)?;
        Ok(Box::new(BrokenRunner { fault: self.fault, inner }))
    }
}

struct BrokenRunner {
    fault: Fault,
    inner: Box<dyn Runner>,
}

impl Runner for BrokenRunner {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        self.inner.upload(weight, first_row, bytes)
    }

    fn limit(&self, pool: Pool) -> u32 {
        self.inner.limit(pool)
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        self.inner.reserve(pool, size)
    }

    fn release(&mut self, pool: Pool) {
        self.inner.release(pool);
    }

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        let fault = self.fault;
        let mut steps = steps.to_vec();
        for step in &mut steps {
            (fault.step)(step);
            step.sequences.iter_mut().for_each(fault.sequence);
        }
        let pending = self.inner.submit(&steps);
        Box::pin(async move {
            let mut outputs = pending.await?;
            outputs.iter_mut().for_each(fault.output);
            Ok(outputs)
        })
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        self.inner.explain(step)
    }

    fn memory_in_use(&self) -> u64 {
        self.inner.memory_in_use()
    }
}

/// Returns the failure of `case` on a backend with `fault`, after checking that the case passes without the fault.
#[track_caller]
fn caught(case: &str, fault: Fault) -> String {
    let case = crate::named(case);
    let suite = Suite::default().seed(5).rounds(0..2).light(true);
    let run = |fault| case.run(&Broken { fault, device: Device::new("broken") }, &suite);
    run(NONE).unwrap_or_else(|failure| panic!("{failure}"));
    run(fault).err().unwrap_or_else(|| panic!("{case:?} did not notice the fault")).to_string()
}

/// Asserts that each of `cases` catches `fault`, with `symptom` in its message.
#[track_caller]
fn all_catch(cases: &str, symptom: &str, fault: Fault) {
    for case in cases.split(' ') {
        let failure = caught(case, fault);
        assert!(failure.contains(symptom), "`{symptom}` is not in: {failure}");
    }
}
