//! Hands several steps to the queue in one submission. All of the host's writes take effect before the first step
//! runs, so each step has tables of its own.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use weftline_kernels::{
    BlockCopy, Error, Output, Pending, Phase, Pool, Result, Sampling, Sequence, Step, StepInput,
};

use super::GpuRunner;
use super::outputs::OutputReader;
use super::receipts::Receipts;
use super::recordings::Part;
use super::sampled::records_bytes;
use super::submitter::Submitter;
use crate::buffers::Buffers;
use crate::lower::{Bucket, Lowered, log_prob_count};
use crate::readback::Staging;
use crate::record::Recording;
use crate::resource::Resource;
use crate::{samplers, step_tables};

/// The most steps in one submission.
const MAX_STEPS: usize = 8;

/// Splits `steps` into as few submissions as possible, and returns the range of steps in each.
pub fn split_into_submissions(steps: &[Step]) -> Vec<Range<usize>> {
    // A later step could overwrite the rows that such a step reads back, or reallocate the logits that it samples from.
    let must_be_last = |step: &Step| {
        let reads_log_probs = step.sequences.iter().any(|sequence| log_prob_count(sequence) > 0);
        step.read_hidden || step.read_logits || reads_log_probs || step.phase == Phase::Sample
    };
    let mut submissions = Vec::<Range<usize>>::new();
    let mut samplers_in_use = HashSet::new();
    for (index, step) in steps.iter().enumerate() {
        // The host's write of a new sampler would replace the old one before the earlier steps have used it.
        let restarts_sampler = |sequence: &Sequence| {
            matches!(sequence.sampling, Some(Sampling::Start { .. }))
                && samplers_in_use.contains(&sequence.slot)
        };
        let may_join =
            index > 0 && !must_be_last(&steps[index - 1]) && !step.sequences.iter().any(restarts_sampler);
        match submissions.last_mut() {
            Some(last) if may_join && last.len() < MAX_STEPS => last.end += 1,
            _ => {
                submissions.push(index..index + 1);
                samplers_in_use.clear();
            }
        }
        for sequence in &step.sequences {
            if sequence.sampling.is_some() {
                samplers_in_use.insert(sequence.slot);
            }
            if let StepInput::Drafted { slot, .. } = sequence.input {
                samplers_in_use.insert(slot);
            }
        }
    }
    submissions
}

/// The dispatches of one part of a step.
struct LoweredPart {
    part: Part,
    lowered: Arc<Lowered>,
}

impl LoweredPart {
    fn bucket(&self) -> Option<Bucket> {
        if let Part::Plan(bucket) = self.part { Some(bucket) } else { None }
    }
}

impl GpuRunner {
    /// Submits one range from [`split_into_submissions`]. `depths` has, for each step, an upper bound on the length
    /// of its sequences.
    pub(super) fn run(&mut self, steps: &[Step], depths: &[u32]) -> Result<Pending<Vec<Output>>> {
        // Growing a buffer invalidates recordings, so every step is prepared before any is recorded.
        let mut lowered_steps = Vec::new();
        for (step_index, step) in steps.iter().enumerate() {
            self.add_step_buffers(step_index)?;
            let mut parts = self.prepare_copies(step_index, &step.copies)?;
            if !step.sequences.is_empty() {
                parts.push(self.prepare_plan(step_index, step, depths[step_index])?);
            }
            lowered_steps.push(parts);
        }
        self.record(&lowered_steps)?;
        let pipelines = &self.context.pipelines;
        if cfg!(not(target_arch = "wasm32")) && !pipelines.replays() && self.receipts.is_none() {
            self.receipts = Some(Receipts::new(pipelines, &mut self.buffers)?);
        }

        let buckets = lowered_steps.iter().flatten().filter_map(LoweredPart::bucket);
        let largest = buckets.max_by_key(|bucket| bucket.rows);
        let class = largest.map_or((0, self.precision), |bucket| (bucket.rows, bucket.precision));
        let mut submitter = Submitter::new(self, class);
        let mut reader = OutputReader::new(self);
        for (step_index, (step, parts)) in steps.iter().zip(lowered_steps).enumerate() {
            for LoweredPart { part, lowered } in parts {
                let passes = if let Part::Plan(_) = part { step.decode_steps } else { 1 };
                match &self.recordings[(step_index, part)] {
                    Recording::Portable(recording) if self.context.options.timings => {
                        let device = &self.context.device;
                        let ticks = recording.encode_timed(device, submitter.encoder(), passes)?;
                        reader.add_timestamps(lowered, ticks);
                    }
                    recording => submitter.add_step(recording, &lowered.dispatches, passes)?,
                }
            }
            reader.add_step(step_index, step);
        }
        submitter.finish(reader)
    }

    /// Frees everything that steps have allocated, after a step failed with `error`. In a browser, any of those
    /// buffers may be invalid. Later steps allocate what they need again, and must start their slots afresh.
    pub(super) fn recover(&mut self, error: &Error) {
        tracing::warn!(%error, "a step failed, so the runner frees its working memory");
        self.checker.forget_slots();
        self.adjustments.clear();
        self.recordings.clear("a step failed");
        self.receipts = None;
        self.step_buffers.clear();
        self.buffers.free_if(Resource::is_made_on_demand);
        self.staging = Staging::new(self.context.capabilities.shard);
        self.late_failure = Arc::default();
    }

    /// Makes the buffers of the step at `step_index`, unless an earlier submission had as many steps.
    fn add_step_buffers(&mut self, step_index: usize) -> Result<()> {
        if step_index == self.step_buffers.len() {
            let context = &self.context;
            let mut buffers = Buffers::new(&context.device, &context.capabilities, &context.options);
            buffers.ensure(Resource::SampledTokens, records_bytes(self.capacity))?;
            self.step_buffers.push(buffers);
        }
        Ok(())
    }

    /// Lowers the copies within each pool, and queues the writes of their tables.
    fn prepare_copies(&mut self, step_index: usize, copies: &[BlockCopy]) -> Result<Vec<LoweredPart>> {
        let mut tables = HashMap::<Pool, Vec<u32>>::new();
        for copy in copies {
            let table = tables.entry(copy.pool).or_insert_with(|| vec![0]);
            table[0] += 1;
            table.extend([copy.from, copy.to]);
        }
        let mut parts = Vec::new();
        for (pool, table) in tables {
            self.step_buffers[step_index].write(Resource::Copies(pool), &table)?;
            let lowered = self.lower_copies(pool, table[0]);
            parts.push(LoweredPart { part: Part::Copies(pool), lowered: Arc::new(lowered) });
        }
        Ok(parts)
    }

    /// Lowers the plan of `step`, allocates its buffers, and queues the writes of its tables.
    fn prepare_plan(&mut self, step_index: usize, step: &Step, depth: u32) -> Result<LoweredPart> {
        self.adjustments.assign(step);
        let shards = self.adjustments.shards_for(step);
        let bucket = Bucket::of(&self.program, self.precision, step, depth, shards);
        let lowered = self.lowerer.lower(bucket)?;
        step_tables::write(&mut self.step_buffers[step_index], &self.adjustments, step, &bucket)?;
        samplers::write_settings(&self.context.device.queue, &self.buffers, &self.adjustments, step);
        if bucket.adjusts {
            let tables = &mut self.step_buffers[step_index];
            samplers::write_adjustments(&mut self.buffers, tables, &self.adjustments, step, &bucket)?;
        }
        let part = Part::Plan(bucket);
        if !self.recordings.contains((step_index, part)) {
            self.allocate_for(&lowered)?;
        }
        Ok(LoweredPart { part, lowered })
    }

    /// Allocates the buffers that `lowered` needs.
    fn allocate_for(&mut self, lowered: &Lowered) -> Result<()> {
        for &(resource, bytes) in &lowered.needs {
            self.buffers.ensure(resource, bytes)?;
        }
        for (resource, constants) in self.lowerer.constants() {
            if !self.buffers.contains(resource) {
                let words = self.vectors.words(&self.program, constants);
                let buffer = self.buffers.add_fixed(resource, "the weights", 4 * words.len() as u64)?;
                self.context.device.queue.write_buffer(buffer, 0, bytemuck::cast_slice(&words));
            }
        }
        Ok(())
    }

    /// Makes sure that each step has recordings that refer to the current buffers.
    fn record(&mut self, steps: &[Vec<LoweredPart>]) -> Result<()> {
        let mut has_replaced_buffer = false;
        for buffers in self.step_buffers.iter_mut().chain([&mut self.buffers]) {
            has_replaced_buffer |= buffers.take_replaced();
        }
        if has_replaced_buffer {
            self.recordings.clear("a buffer grew");
        }
        for (step_index, parts) in steps.iter().enumerate() {
            let buffer = |resource: Resource| {
                if resource.belongs_to_step() {
                    &self.step_buffers[step_index][resource]
                } else {
                    &self.buffers[resource]
                }
            };
            for LoweredPart { part, lowered } in parts {
                let record = || self.context.pipelines.record(&lowered.dispatches, buffer);
                self.recordings.ensure((step_index, *part), lowered, record)?;
            }
        }
        Ok(())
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
        // The next round's new sampler must not be written before this round has sampled.
        assert_eq!(split_into_submissions(&[round.clone(), round].concat()), [0..5, 5..8]);
    }
}
