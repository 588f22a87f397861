//! The `Runner` of both backends. It works during each call, so its futures are always ready.

use std::future::ready;
use std::sync::Arc;

use weftline_kernels::{
    BoxFuture, Capacity, Checker, Error, MAX_SIZE, Output, Outputs, Pending, Phase, Pool, Precision, Program,
    Result, Runner, SampledTokens, Step, StepInput, Value, WeightId,
};

use super::slot::Slot;
use super::system::ensure_free;
use super::{Executor, Memory, Pass, Span};

pub struct HostRunner<E> {
    program: Arc<Program>,
    /// The precision of steps that do not ask to be exact.
    precision: Precision,
    checker: Checker,
    executor: E,
    memory: Memory,
    slots: Vec<Slot>,
    // The lists that a `Pass` borrows, kept so that decoding does not allocate them.
    tokens: Vec<u32>,
    positions: Vec<u32>,
    selected: Vec<usize>,
    spans: Vec<Span>,
}

/// What a step needs of the executor: a draw is made here, from the logits.
fn computed(step: &Step) -> Outputs {
    let outputs = step.outputs();
    Outputs { logits: outputs.logits || outputs.tokens, tokens: false, ..outputs }
}

impl<E: Executor + 'static> HostRunner<E> {
    /// `executor` is called once the capacity is known to be sane and the weights to fit.
    pub fn compile(
        program: Arc<Program>,
        capacity: Capacity,
        precision: Precision,
        executor: impl FnOnce(Arc<Program>) -> Result<E>,
    ) -> Result<Box<dyn Runner>> {
        let checker = Checker::new(program.clone(), capacity)?;
        ensure_free(program.weights().map(|(_, weight)| weight.bytes()).sum(), "the weights")?;
        Ok(Box::new(Self {
            precision,
            checker,
            executor: executor(program.clone())?,
            memory: Memory::new(&program, capacity)?,
            slots: vec![Slot::default(); capacity.slots as usize],
            tokens: Vec::new(),
            positions: Vec::new(),
            selected: Vec::new(),
            spans: Vec::new(),
            program,
        }))
    }

    fn grow(&mut self, pool: Pool, size: u32) -> Result<()> {
        let what = match pool {
            Pool::Pages(_) => "the key/value cache",
            Pool::StateSlots => "the recurrent state",
        };
        let limit = self.limit(pool);
        let added = self.checker.reserve(pool, size)?;
        if size > limit {
            return Err(Error::OutOfMemory(format!("{what} ({size} units are over the limit of {limit})")));
        }
        if added > 0 {
            ensure_free(self.program.block_bytes(pool).saturating_mul(added.into()), what)?;
            self.memory.grow(pool, added, what)?;
            self.checker.grown(pool, size);
        }
        Ok(())
    }

    fn step(&mut self, step: &Step) -> Result<Output> {
        step.copies.iter().for_each(|&copy| self.memory.copy(copy));
        let mut output =
            Output { sampled: vec![SampledTokens::default(); step.sequences.len()], ..Output::default() };
        for repeat in 0..step.decode_steps as usize {
            if step.phase != Phase::Sample {
                self.consume(step);
                if self.spans.is_empty() {
                    break;
                }
                let pass = Pass {
                    plan: step.plan,
                    outputs: computed(step),
                    precision: step.precision(self.precision),
                    sequences: &step.sequences,
                    tokens: &self.tokens,
                    positions: &self.positions,
                    selected: &self.selected,
                    spans: &self.spans,
                    repeat,
                };
                self.executor.run(&pass, &mut self.memory)?;
            }
            self.draw(step, &mut output.sampled);
        }
        let plan = &self.program[step.plan];
        let read = |value: Option<Value>| {
            let Some(value) = value.filter(|_| step.selected() > 0) else { return Vec::new() };
            let length = step.selected() as usize * plan.width(value) as usize;
            // With every slot finished, no pass ran.
            if self.spans.is_empty() {
                vec![0.0; length]
            } else {
                self.executor.result(value)[..length].to_vec()
            }
        };
        output.hidden = read(plan.hidden().filter(|_| step.read_hidden));
        output.logits = read(plan.logits().filter(|_| step.read_logits));
        Ok(output)
    }

    /// Lists the rows of the next pass, and moves the slots past them.
    fn consume(&mut self, step: &Step) {
        self.tokens.clear();
        self.positions.clear();
        self.selected.clear();
        self.spans.clear();
        for (index, sequence) in step.sequences.iter().enumerate() {
            let first = self.tokens.len();
            let own = &self.slots[sequence.slot as usize];
            match sequence.input {
                StepInput::Tokens { ref ids, .. } => self.tokens.extend(ids),
                StepInput::LastSampled => self.tokens.push(if own.finished { 0 } else { own.token }),
                StepInput::Drafted { anchor, slot, count, .. } => {
                    self.tokens.push(anchor);
                    self.tokens.extend(self.slots[slot as usize].proposal(count));
                }
            }
            let slot = &mut self.slots[sequence.slot as usize];
            if let Some(position) = sequence.input.position() {
                slot.length = position;
                slot.finished = false;
            }
            let position = slot.length;
            let end = slot.length + sequence.input.tokens();
            self.positions.extend(position..end);
            self.selected.extend(sequence.select.iter().map(|&row| first + row as usize));
            if !slot.finished {
                let rows = first..self.tokens.len();
                self.spans.push(Span { sequence: index, rows, position: position as usize });
                slot.length = end;
            }
        }
    }

    fn draw(&mut self, step: &Step, sampled: &mut [SampledTokens]) {
        let plan = &self.program[step.plan];
        let Some(logits) = plan.logits() else { return };
        let width = plan.width(logits) as usize;
        let mut rows = 0..0;
        let mut selected = 0..0;
        for (sequence, sampled) in step.sequences.iter().zip(sampled) {
            rows = rows.end..rows.end + sequence.input.tokens() as usize;
            selected = selected.end..selected.end + sequence.select.len();
            let slot = &mut self.slots[sequence.slot as usize];
            if sequence.sampling.is_none() || slot.finished {
                continue;
            }
            let logits = &self.executor.result(logits)[selected.start * width..selected.end * width];
            slot.start(sequence);
            if sequence.verify {
                slot.verify(logits.chunks(width), &self.tokens[rows.start + 1..rows.end], sampled);
            } else {
                slot.draw(&logits[logits.len() - width..], sequence.mask.as_deref(), sampled);
            }
        }
    }
}

impl<E: Executor + 'static> Runner for HostRunner<E> {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        let admitted = self.checker.upload(weight, first_row, bytes.len());
        Box::pin(ready(admitted.map(|_| self.executor.upload(weight, first_row as usize, bytes))))
    }

    fn limit(&self, pool: Pool) -> u32 {
        (isize::MAX as u64 / self.program.block_bytes(pool).max(1)).min(MAX_SIZE.into()) as u32
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        Box::pin(ready(self.grow(pool, size)))
    }

    fn release(&mut self, pool: Pool) {
        if self.checker.size(pool) > 0 {
            self.memory.release(pool);
            self.checker.released(pool);
        }
    }

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        if let Err(error) = self.checker.submit(steps) {
            return Box::pin(ready(Err(error)));
        }
        let outputs: Result<Vec<Output>> = steps.iter().map(|step| self.step(step)).collect();
        if outputs.is_err() {
            self.checker.forget_slots();
        }
        Box::pin(ready(outputs))
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        self.checker.plan(step)?;
        let computes = step.phase != Phase::Sample && !step.sequences.is_empty();
        let precision = step.precision(self.precision);
        let mut lines =
            if computes { self.executor.explain(step.plan, computed(step), precision) } else { Vec::new() };
        lines.extend(step.outputs().tokens.then(|| "sample".into()));
        Ok(lines)
    }

    fn memory_in_use(&self) -> u64 {
        self.executor.bytes() + self.memory.bytes()
    }
}
