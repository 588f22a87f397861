//! A backend that computes nothing: its likeliest token at each position is given.

use std::collections::HashMap;
use std::sync::Arc;

use weftline_kernels::{
    BoxFuture, Capacity, Checker, Output, Pending, Phase, Pool, Program, Result, Runner, SampledTokens,
    Sampling, Sequence, Step, StepInput, WeightId,
};
use weftline_sampling::Sampler;

/// In a script, stands for logits that are all NaN.
pub const NAN: u32 = u32::MAX;

pub struct Script {
    checker: Checker,
    /// The token at each position from 1 on. It repeats.
    tokens: Vec<u32>,
    vocabulary: u32,
    slots: HashMap<u32, Slot>,
}

#[derive(Default)]
struct Slot {
    length: u32,
    sampler: Option<(Sampler, Vec<u32>)>,
    finished: bool,
}

impl Script {
    pub fn new(program: &Arc<Program>, capacity: Capacity, vocabulary: u32, tokens: &[u32]) -> Self {
        let mut checker = Checker::new(program.clone(), capacity).unwrap();
        for (id, weight) in program.weights() {
            checker.upload(id, 0, weight.bytes() as usize).unwrap();
        }
        Self { checker, tokens: tokens.to_vec(), vocabulary, slots: HashMap::new() }
    }

    fn logits(&self, position: u32) -> Vec<f32> {
        match self.tokens[position as usize % self.tokens.len()] {
            NAN => vec![f32::NAN; self.vocabulary as usize],
            next => (0..self.vocabulary).map(|token| if token == next { 50.0 } else { 0.0 }).collect(),
        }
    }

    fn pass(&mut self, step: &Step, sequence: &Sequence, logits: &mut Vec<f32>, sampled: &mut SampledTokens) {
        let mut slot = self.slots.remove(&sequence.slot).unwrap_or_default();
        match &sequence.input {
            _ if step.phase == Phase::Sample => {}
            StepInput::Tokens { position, ids } => {
                (slot.length, slot.finished) = (position + ids.len() as u32, false)
            }
            StepInput::LastSampled => slot.length += u32::from(!slot.finished),
            StepInput::Drafted { .. } => unreachable!("a scripted model has no draft"),
        }
        let first = slot.length - sequence.input.tokens();
        logits.extend(
            sequence.select.iter().filter(|_| step.read_logits).flat_map(|row| self.logits(first + row)),
        );
        if let Some(Sampling::Start { sampler, stop }) = &sequence.sampling {
            slot.sampler = Some(((**sampler).clone(), stop.clone()));
        }
        if let Some((sampler, stop)) =
            slot.sampler.as_mut().filter(|_| sequence.sampling.is_some() && !slot.finished)
        {
            match sampler.draw(&self.logits(slot.length - 1), sequence.mask.as_deref()) {
                Ok(token) => {
                    sampler.observe(token);
                    sampled.tokens.push(token);
                    slot.finished = stop.contains(&token);
                }
                Err(fault) => (sampled.fault, slot.finished) = (Some(fault), true),
            }
        }
        self.slots.insert(sequence.slot, slot);
    }

    fn step(&mut self, step: &Step) -> Output {
        let mut output = Output::default();
        for sequence in &step.sequences {
            let mut sampled = SampledTokens::default();
            (0..step.decode_steps).for_each(|_| self.pass(step, sequence, &mut output.logits, &mut sampled));
            output.sampled.push(sampled);
        }
        output
    }
}

impl Runner for Script {
    fn upload(&mut self, _: WeightId, _: u32, _: &[u8]) -> Pending<()> {
        unreachable!("the engine uploads nothing")
    }

    fn limit(&self, _: Pool) -> u32 {
        u32::MAX
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        self.checker.grown(pool, size);
        Box::pin(async { Ok(()) })
    }

    fn release(&mut self, pool: Pool) {
        self.checker.released(pool);
    }

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        let outputs = self.checker.submit(steps).map(|_| steps.iter().map(|step| self.step(step)).collect());
        Box::pin(async { outputs })
    }

    fn explain(&mut self, _: &Step) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn memory_in_use(&self) -> u64 {
        0
    }
}
