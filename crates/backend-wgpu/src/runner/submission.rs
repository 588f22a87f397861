//! Hands several steps to the queue at once. All of the host's writes land before the first of them runs, so each
//! step has tables of its own.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use weftline_kernels::{BlockCopy, Output, Pending, Phase, Result, Sampling, Sequence, Step, StepInput};

use super::GpuRunner;
use super::answers::{Answers, records_bytes};
use crate::buffers::Buffers;
use crate::lower::{Bucket, KEPT_BUCKETS, Lowered};
use crate::readback::Staging;
use crate::resource::Resource;
use crate::{samplers, step_tables};

/// The most steps in one submission.
const PLACES: usize = 8;

/// Cuts `steps` into as few submissions as can be.
pub fn divide(steps: &[Step]) -> Vec<Range<usize>> {
    // A later step could overwrite the rows that this one reads back, or outgrow the logits that it draws from.
    let must_be_last = |step: &Step| step.read_hidden || step.read_logits || step.phase == Phase::Sample;
    let mut parts = Vec::<Range<usize>>::new();
    let mut samplers_in_use = HashSet::new();
    for (index, step) in steps.iter().enumerate() {
        let restarts = |s: &Sequence| {
            matches!(s.sampling, Some(Sampling::Start { .. })) && samplers_in_use.contains(&s.slot)
        };
        let may_join = index > 0 && !must_be_last(&steps[index - 1]) && !step.sequences.iter().any(restarts);
        match parts.last_mut() {
            Some(part) if may_join && part.len() < PLACES => part.end += 1,
            _ => {
                parts.push(index..index + 1);
                samplers_in_use.clear();
            }
        }
        for sequence in &step.sequences {
            samplers_in_use.extend(sequence.sampling.as_ref().map(|_| sequence.slot));
            if let StepInput::Drafted { slot, .. } = sequence.input {
                samplers_in_use.insert(slot);
            }
        }
    }
    parts
}

/// A step's bucket and dispatches, unless it only copies.
type Pass = Option<(Bucket, Arc<Lowered>)>;

impl GpuRunner {
    /// Submits one part from [`divide`]. The sequences of each step end no longer than its depth.
    pub(super) fn run(&mut self, steps: &[Step], depths: &[u32]) -> Result<Pending<Vec<Output>>> {
        // Growth outdates recordings, so all of it comes first.
        let prepare = |place| self.prepare(place, &steps[place], depths[place]);
        let passes = (0..steps.len()).map(prepare).collect::<Result<Vec<_>>>()?;
        self.record(&passes)?;

        let device = &self.context.device;
        let mut answers = Answers::new(self);
        // wgpu's own commands cannot share an encoder with replayed ones.
        let mut commands = Vec::new();
        let mut encoder = None::<wgpu::CommandEncoder>;
        for (place, (step, pass)) in steps.iter().zip(passes).enumerate() {
            if !step.copies.is_empty() {
                commands.extend(encoder.take().map(wgpu::CommandEncoder::finish));
                commands.push(self.encode_copies(&step.copies));
            }
            if let Some((bucket, lowered)) = pass {
                let encoder = encoder.get_or_insert_with(|| device.encoder());
                let ticks = self.recordings[&(place, bucket)].encode_step(
                    device,
                    encoder,
                    step.decode_steps,
                    self.context.options.timings,
                )?;
                answers.time(lowered, ticks);
            }
            answers.expect(place, step);
        }
        commands.extend(encoder.map(wgpu::CommandEncoder::finish));
        answers.submit(commands)
    }

    /// Frees all that steps have allocated, after one of them failed: in a browser, any of those buffers may be
    /// invalid. Later steps allocate what they need again, and must start their slots afresh.
    pub(super) fn recover(&mut self) {
        self.checker.forget_slots();
        self.adjustments.clear();
        self.recordings.clear();
        self.places.clear();
        self.buffers.free_if(Resource::is_made_on_demand);
        self.staging = Staging::new(self.context.capabilities.shard);
        self.late_failure = Arc::default();
    }

    /// Makes room for `step`, and queues the writes of its tables.
    fn prepare(&mut self, place: usize, step: &Step, depth: u32) -> Result<Pass> {
        if place == self.places.len() {
            let mut own = Buffers::new(self.context.clone());
            own.ensure(Resource::SampledTokens, records_bytes(self.capacity))?;
            self.places.push(own);
        }
        let copied = step.copies.iter().flat_map(|copy| self.members(copy.pool));
        if let Some(largest) = copied.map(|(_, bytes)| bytes).max() {
            self.buffers.ensure(Resource::Transit, largest)?;
        }
        if step.sequences.is_empty() {
            return Ok(None);
        }
        self.adjustments.assign(step);
        let shards = self.adjustments.shards_for(step);
        let bucket = Bucket::of(&self.program, self.precision, step, depth, shards);
        let lowered = self.lowerer.lower(bucket)?;
        step_tables::write(&mut self.places[place], &self.adjustments, step, &bucket)?;
        samplers::write_settings(&self.context.device.queue, &self.buffers, &self.adjustments, step);
        if bucket.adjusts {
            let tables = &mut self.places[place];
            samplers::write_adjustments(&mut self.buffers, tables, &self.adjustments, step, &bucket)?;
        }
        if !self.recordings.contains_key(&(place, bucket)) {
            self.provide(&lowered)?;
        }
        Ok(Some((bucket, lowered)))
    }

    /// Makes the buffers that `lowered` needs.
    fn provide(&mut self, lowered: &Lowered) -> Result<()> {
        for &(resource, bytes) in &lowered.needs {
            self.buffers.ensure(resource, bytes)?;
        }
        for (resource, constants) in self.lowerer.constants() {
            if !self.buffers.contains(resource) {
                let words = self.vectors.words(constants);
                let buffer = self.buffers.add_fixed(resource, "the weights", 4 * words.len() as u64)?;
                self.context.device.queue.write_buffer(buffer, 0, bytemuck::cast_slice(&words));
            }
        }
        Ok(())
    }

    /// Makes sure that each pass has a recording on today's buffers.
    fn record(&mut self, passes: &[Pass]) -> Result<()> {
        let wanted = || passes.iter().enumerate().filter_map(|(place, pass)| Some((place, pass.as_ref()?)));
        let mut outdated = self.recordings.len() >= KEPT_BUCKETS
            && wanted().any(|(place, (bucket, _))| !self.recordings.contains_key(&(place, *bucket)));
        for buffers in self.places.iter_mut().chain([&mut self.buffers]) {
            outdated |= buffers.take_replaced();
        }
        if outdated {
            self.recordings.clear();
        }
        for (place, (bucket, lowered)) in wanted() {
            if let Entry::Vacant(entry) = self.recordings.entry((place, *bucket)) {
                let buffer = |resource: Resource| {
                    if resource.belongs_to_step() {
                        &self.places[place][resource]
                    } else {
                        &self.buffers[resource]
                    }
                };
                entry.insert(self.context.pipelines.record(&lowered.dispatches, buffer)?);
            }
        }
        Ok(())
    }

    /// WebGPU cannot copy within a buffer, so each page or state slot goes through another.
    fn encode_copies(&self, copies: &[BlockCopy]) -> wgpu::CommandBuffer {
        let mut encoder = self.context.device.encoder();
        for copy in copies {
            for (resource, bytes) in self.members(copy.pool) {
                let buffer = &self.buffers[resource];
                let transit = &self.buffers[Resource::Transit];
                encoder.copy_buffer_to_buffer(buffer, u64::from(copy.from) * bytes, transit, 0, bytes);
                encoder.copy_buffer_to_buffer(transit, 0, buffer, u64::from(copy.to) * bytes, bytes);
            }
        }
        encoder.finish()
    }
}

#[cfg(test)]
mod tests {
    use weftline_kernels::Program;
    use weftline_sampling::{Sampler, Settings};

    use super::*;

    fn step(slot: u32, input: StepInput, sampling: Option<Sampling>) -> Step {
        let mut sequence = Sequence::new(slot, input, Vec::new());
        sequence.sampling = sampling;
        Step::new(Program::new().add_plan(), vec![sequence])
    }

    #[test]
    fn a_round_of_drafting_and_verifying_is_one_submission() {
        let sampler = Arc::new(Sampler::new(Settings::greedy(), 4, &[]).unwrap());
        let start = Some(Sampling::Start { sampler, stop: Vec::new() });
        let anchor = StepInput::Tokens { position: 0, ids: vec![0] };
        let round = [
            step(1, anchor.clone(), None),
            step(1, anchor, start.clone()),
            step(1, StepInput::LastSampled, Some(Sampling::Continue)),
            step(0, StepInput::Drafted { position: 0, anchor: 0, slot: 1, count: 2 }, start),
        ];
        // The next round's new sampler must not land before this one has drawn.
        assert_eq!(divide(&[round.clone(), round].concat()), [0..5, 5..8]);
    }
}
