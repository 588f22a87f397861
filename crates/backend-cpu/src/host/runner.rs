//! The `Runner` of both CPU backends. It computes during each call, so its futures are always ready.

use std::future::ready;
use std::sync::Arc;

use weftline_kernels::{
    BoxFuture, Capacity, Checker, Error, MAX_SIZE, MatrixRows, Output, Outputs, Pending, Phase, Pool,
    Precision, Program, Result, Runner, SampledTokens, Step, StepInput, Value, WeightId,
};
#[cfg(not(target_arch = "wasm32"))]
use weftline_kernels::{BufferId, VisitRows};

use super::slot::Slot;
use super::system::ensure_free;
use super::{Executor, Memory, Pass, SequenceSpan};

pub struct HostRunner<E> {
    program: Arc<Program>,
    /// The precision of steps that do not ask to be exact.
    precision: Precision,
    checker: Checker,
    executor: E,
    memory: Memory,
    slots: Vec<Slot>,
    // The lists that a `Pass` borrows. They are kept here so that decoding does not allocate.
    tokens: Vec<u32>,
    positions: Vec<u32>,
    selected: Vec<usize>,
    spans: Vec<SequenceSpan>,
}

/// What a step needs from the executor. The runner samples tokens itself, so sampling needs only the logits.
fn executor_outputs(step: &Step) -> Outputs {
    let outputs = step.outputs();
    Outputs { logits: outputs.logits || outputs.tokens, tokens: false, ..outputs }
}

impl<E: Executor + 'static> HostRunner<E> {
    /// Builds a runner. `executor` is called only after the capacity is found valid and the weights are found to fit
    /// in memory.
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
            Pool::Pages(_) => "the KV cache",
            Pool::StateSlots => "the recurrent state",
        };
        let limit = self.limit(pool);
        let added = self.checker.reserve(pool, size)?;
        if size > limit {
            return Err(Error::OutOfMemory(format!("{what} ({size} blocks are over the limit of {limit})")));
        }
        if added > 0 {
            ensure_free(self.program.block_bytes(pool).saturating_mul(added.into()), what)?;
            self.memory.grow(pool, added, what)?;
            self.checker.grown(pool, size);
            tracing::debug!(?pool, size, "grew a pool");
        }
        Ok(())
    }

    fn step(&mut self, step: &Step) -> Result<Output> {
        for &copy in &step.copies {
            let (source, target) = self.memory.blocks_of(copy);
            self.executor.copy(source, target);
        }
        let mut output =
            Output { sampled: vec![SampledTokens::default(); step.sequences.len()], ..Output::default() };
        for decode_step in 0..step.decode_steps as usize {
            if step.phase != Phase::Sample {
                self.begin_pass(step);
                if self.spans.is_empty() {
                    break;
                }
                let pass = Pass {
                    plan: step.plan,
                    outputs: executor_outputs(step),
                    precision: step.precision(self.precision),
                    sequences: &step.sequences,
                    tokens: &self.tokens,
                    inputs: step.input_rows(),
                    positions: &self.positions,
                    selected: &self.selected,
                    spans: &self.spans,
                    decode_step,
                };
                self.executor.run(&pass, &mut self.memory)?;
            }
            self.sample(step, &mut output.sampled);
        }
        let plan = &self.program[step.plan];
        if step.read_hidden {
            output.hidden = self.read_back(step, plan.hidden());
        }
        if step.read_logits {
            output.logits = self.read_back(step, plan.logits());
        }
        Ok(output)
    }

    /// Copies the selected rows of one of the results of `step`.
    fn read_back(&self, step: &Step, result: Option<Value>) -> Vec<f32> {
        let Some(value) = result else { return Vec::new() };
        let length = step.read_rows() as usize * self.program[step.plan].width(value) as usize;
        // If no row is selected, the result was not computed. If every slot had finished, no pass ran.
        if length == 0 || self.spans.is_empty() {
            return vec![0.0; length];
        }
        self.executor.result(value)[..length].to_vec()
    }

    /// Lists the tokens of the next pass, and advances each slot past its tokens.
    fn begin_pass(&mut self, step: &Step) {
        self.tokens.clear();
        self.positions.clear();
        self.selected.clear();
        self.spans.clear();
        for (index, sequence) in step.sequences.iter().enumerate() {
            let first = self.tokens.len();
            let own_slot = &self.slots[sequence.slot as usize];
            match sequence.input {
                StepInput::Tokens { ref ids, .. } => self.tokens.extend(ids),
                StepInput::LastSampled => {
                    self.tokens.push(if own_slot.finished { 0 } else { own_slot.token })
                }
                StepInput::Drafted { anchor, slot, count, .. } => {
                    self.tokens.push(anchor);
                    self.tokens.extend(self.slots[slot as usize].draft_tokens(count));
                }
            }
            let slot = &mut self.slots[sequence.slot as usize];
            if let Some(position) = sequence.input.position() {
                slot.length = position;
                slot.finished = sequence.is_padding;
            }
            let position = slot.length;
            let end = slot.length + sequence.input.tokens();
            self.positions.extend(position..end);
            self.selected.extend(sequence.select.iter().map(|&row| first + row as usize));
            if !slot.finished {
                let rows = first..self.tokens.len();
                self.spans.push(SequenceSpan { sequence: index, rows, position: position as usize });
                slot.length = end;
            }
        }
    }

    /// Samples the next token of each sequence that asks for one, or verifies its drafts.
    fn sample(&mut self, step: &Step, sampled: &mut [SampledTokens]) {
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
                slot.verify(sequence, logits.chunks(width), &self.tokens[rows.start + 1..rows.end], sampled);
            } else {
                slot.sample(sequence, &logits[logits.len() - width..], sampled);
            }
        }
    }
}

impl<E: Executor + 'static> Runner for HostRunner<E> {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        if let Err(error) = self.checker.upload(weight, first_row, bytes.len()) {
            return Box::pin(ready(Err(error)));
        }
        self.executor.upload(weight, first_row as usize, bytes);
        Box::pin(ready(Ok(())))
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
        let mut lines = Vec::new();
        if step.phase != Phase::Sample && !step.sequences.is_empty() {
            lines = self.executor.explain(step.plan, executor_outputs(step), step.precision(self.precision));
        }
        if step.outputs().tokens {
            lines.push("sample".into());
        }
        Ok(lines)
    }

    fn memory_in_use(&self) -> u64 {
        self.executor.bytes() + self.memory.bytes()
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn write_buffer(&mut self, buffer: BufferId, rows: &[f32]) -> Result<()> {
        self.checker.buffer_write(buffer, rows.len())?;
        self.memory.buffers[buffer.index()].view_mut()[..rows.len()].copy_from_slice(rows);
        Ok(())
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn read_buffers(&mut self, buffers: &[BufferId], rows: u32, visit: &mut VisitRows) -> Result<()> {
        for (index, &buffer) in buffers.iter().enumerate() {
            let length = self.checker.buffer_read(buffer, rows)?;
            visit(index, &self.memory.buffers[buffer.index()].view()[..length])?;
        }
        Ok(())
    }

    fn host_matrix(&self, weight: WeightId) -> Option<Box<dyn MatrixRows + '_>> {
        if weight.index() < self.program.weights().len() { self.executor.matrix(weight) } else { None }
    }
}
