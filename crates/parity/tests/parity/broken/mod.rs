//! The suite can fail: it passes the reference, and catches the reference with one thing done wrong.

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

/// Changes what goes into a reference and what comes out of it.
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

/// A copy of `program`, with the same ids, whose caches and ops have been through `fault`.
fn rewritten(program: &Program, fault: Fault) -> Result<Program> {
    let mut copy = Program::new();
    for (_, weight) in program.weights() {
        copy.add_weight(&weight.name, weight.format, weight.columns, weight.rows)?;
    }
    program.kv_cache_groups().try_for_each(|(_, group)| copy.add_kv_cache_group(group.window).map(drop))?;
    program.states().try_for_each(|(_, &size)| copy.add_state(size).map(drop))?;
    program.buffers().try_for_each(|(_, buffer)| copy.add_buffer(buffer.width, buffer.rows).map(drop))?;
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

struct Broken(Fault, Device);

impl Backend for Broken {
    fn device(&self) -> &Device {
        &self.1
    }

    fn compile(&self, program: Arc<Program>, capacity: Capacity, _: Precision) -> Result<Box<dyn Runner>> {
        let reference = if self.0.rounds_inputs { Reference::rounding_inputs() } else { Reference::new() };
        let program = Arc::new(rewritten(&program, self.0)?);
        Ok(Box::new(BrokenRunner(self.0, reference.compile(program, capacity, Precision::Fast)?)))
    }
}

struct BrokenRunner(Fault, Box<dyn Runner>);

impl Runner for BrokenRunner {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        self.1.upload(weight, first_row, bytes)
    }

    fn limit(&self, pool: Pool) -> u32 {
        self.1.limit(pool)
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        self.1.reserve(pool, size)
    }

    fn release(&mut self, pool: Pool) {
        self.1.release(pool);
    }

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        let fault = self.0;
        let mut steps = steps.to_vec();
        for step in &mut steps {
            (fault.step)(step);
            step.sequences.iter_mut().for_each(fault.sequence);
        }
        let pending = self.1.submit(&steps);
        Box::pin(async move {
            let mut outputs = pending.await?;
            outputs.iter_mut().for_each(fault.output);
            Ok(outputs)
        })
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        self.1.explain(step)
    }

    fn memory_in_use(&self) -> u64 {
        self.1.memory_in_use()
    }
}

/// The failure of `case` on a backend with `fault`, which it passes without.
#[track_caller]
fn caught(case: &str, fault: Fault) -> String {
    let case = crate::named(case);
    let suite = Suite::default().seed(5).rounds(0..2).light(true);
    let run = |fault| case.run(&Broken(fault, Device::new("broken")), &suite);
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
