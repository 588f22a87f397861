//! Gathers what the steps of a submission read back, so that one mapping brings it all.

use std::ops::Range;
use std::sync::Arc;

use weftline_kernels::{Capacity, Error, Output, Pending, Result, Step, Value};

use super::GpuRunner;
use crate::buffers::{GUARD_BYTES, POISON};
use crate::lower::{Lowered, ring_length};
use crate::readback;
use crate::resource::Resource;
use crate::step_tables::draw_count;

/// The size of [`Resource::SampledTokens`], which has a record for each slot.
pub fn records_bytes(capacity: Capacity) -> u64 {
    4 * u64::from(capacity.slots) * u64::from(ring_length(capacity) + 1)
}

pub struct Answers<'a> {
    runner: &'a GpuRunner,
    /// For each step its records, hidden states and logits. Those that are not wanted are empty.
    parts: Vec<(&'a wgpu::Buffer, Range<u64>)>,
    /// For each step, the results of each sequence.
    counts: Vec<Vec<usize>>,
    /// Dispatches, and the buffer of their timestamps.
    timed: Vec<(Arc<Lowered>, wgpu::Buffer)>,
}

impl<'a> Answers<'a> {
    pub fn new(runner: &'a GpuRunner) -> Self {
        Self { runner, parts: Vec::new(), counts: Vec::new(), timed: Vec::new() }
    }

    /// The words of one sequence's record.
    fn record(&self) -> usize {
        ring_length(self.runner.capacity) as usize + 1
    }

    /// Adds the output of the next step.
    pub fn expect(&mut self, place: usize, step: &Step) {
        let runner = self.runner;
        let records = &self.runner.places[place][Resource::SampledTokens];
        let plan = &runner.program[step.plan];
        let rows_of =
            |value: Option<Value>, wanted: bool| match value.filter(|_| wanted && step.selected() > 0) {
                Some(value) => (
                    &runner.buffers[Resource::Result(step.plan, value)],
                    0..4 * u64::from(step.selected()) * u64::from(plan.width(value)),
                ),
                None => (records, 0..0),
            };
        let recorded = if step.outputs().tokens { step.sequences.len() } else { 0 };
        self.parts.extend([
            (records, 0..(4 * self.record() * recorded) as u64),
            rows_of(plan.hidden(), step.read_hidden),
            rows_of(plan.logits(), step.read_logits),
        ]);
        self.counts
            .push(step.sequences.iter().map(|s| (draw_count(s) * step.decode_steps) as usize).collect());
    }

    pub fn time(&mut self, lowered: Arc<Lowered>, ticks: Option<wgpu::Buffer>) {
        self.timed.extend(ticks.map(|ticks| (lowered, ticks)));
    }

    /// Submits `commands`, and then reads the outputs, the timestamps and any guards.
    pub fn submit(self, commands: Vec<wgpu::CommandBuffer>) -> Result<Pending<Vec<Output>>> {
        let record = self.record();
        let Self { runner, parts, counts, timed } = self;
        let (guarded, guards): (Vec<_>, Vec<_>) =
            runner.places.iter().chain([&runner.buffers]).flat_map(|buffers| buffers.guarded()).unzip();
        let ticks = timed.iter().map(|(_, ticks)| (ticks, 0..ticks.size()));
        let guards = guards.into_iter().map(|buffer| (buffer, buffer.size() - GUARD_BYTES..buffer.size()));
        let parts: Vec<_> = parts.into_iter().chain(ticks).chain(guards).collect();
        let context = runner.context.clone();
        let words = runner.staging.submit(&context.device, commands, &parts)?;

        Ok(Box::pin(async move {
            let mut parts = words.await?.into_iter();
            let outputs = counts.iter().map(|counts| {
                let [records, hidden, logits] = std::array::from_fn(|_| parts.next().unwrap_or_default());
                let mut records = records.chunks(record);
                let sampled =
                    |&count| records.next().map(|own| readback::sampled(own, count)).unwrap_or_default();
                let sampled = counts.iter().map(sampled).collect();
                Output { sampled, hidden: bytemuck::cast_vec(hidden), logits: bytemuck::cast_vec(logits) }
            });
            let outputs = outputs.collect();
            for ((lowered, _), ticks) in timed.iter().zip(&mut parts) {
                let period = context.device.queue.get_timestamp_period();
                context.timings.add(&lowered.dispatches, &bytemuck::pod_collect_to_vec(&ticks), period);
            }
            let intact = |words: &Vec<u32>| words.iter().all(|word| word.to_le_bytes() == [POISON; 4]);
            match guarded.iter().zip(parts).find(|(_, guard)| !intact(guard)) {
                Some((resource, _)) => {
                    Err(Error::Device(format!("a kernel wrote past the end of {resource:?}")))
                }
                None => Ok(outputs),
            }
        }))
    }
}
