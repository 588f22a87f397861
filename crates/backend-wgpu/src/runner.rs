//! A compiled program: its buffers, and a recording for each size of step that it has seen.

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;

use weftline_kernels::{
    BoxFuture, Capacity, Checker, Drawn, Error, Output, Pending, Pool, Precision, Program, Result, Runner,
    Step, Transfer, WeightId,
};
use weftline_shaders::shared::{Lane, Sampler};

use crate::buffers::{Buffers, GUARD_BYTES, POISON, Resource};
use crate::context::Context;
use crate::lower::{Bucket, KEPT_BUCKETS, Lowered, Lowerer};
use crate::readback::{self, Staging};
use crate::record::Recording;
use crate::rules::Rules;
use crate::step_tables;
use crate::weights::{Uploader, Vectors};

pub struct GpuRunner {
    context: Arc<Context>,
    program: Arc<Program>,
    capacity: Capacity,
    checker: Checker,
    lowerer: Lowerer,
    vectors: Vectors,
    recordings: HashMap<Bucket, Recording>,
    buffers: Buffers,
    staging: Staging,
    /// From the first upload to the first step.
    uploader: Option<Uploader>,
}

impl GpuRunner {
    pub fn new(
        context: Arc<Context>,
        rules: Rules,
        program: Arc<Program>,
        capacity: Capacity,
        precision: Precision,
    ) -> Result<Self> {
        let checker = Checker::new(program.clone(), capacity)?;
        let lowerer =
            Lowerer::new(program.clone(), context.capabilities.clone(), rules, precision, capacity)?;
        let mut buffers = Buffers::new(context.clone());
        // Largest first, so that small buffers fill the gaps in the allocator's blocks.
        let mut sizes: Vec<_> = lowerer.placement.buffers.iter().copied().enumerate().collect();
        sizes.sort_by_key(|&(_, (bytes, _))| std::cmp::Reverse(bytes));
        for (index, (bytes, first)) in sizes {
            buffers.add_fixed(Resource::Weights(index), &format!("`{}`", program[first].name), bytes)?;
        }
        let (lanes, rows) = (u64::from(capacity.lanes), u64::from(Bucket::round_rows(capacity.rows)));
        buffers.ensure(Resource::Lanes, lanes * size_of::<Lane>() as u64)?;
        buffers.ensure(Resource::Samplers, lanes * size_of::<Sampler>() as u64)?;
        buffers.ensure(Resource::Drawn, lanes * 4 * u64::from(capacity.repeats + 1))?;
        for (buffer, &width) in program.buffers() {
            buffers.ensure(Resource::Buffer(buffer), rows * 4 * u64::from(width))?;
        }
        let (vectors, recordings, staging) = (Vectors::new(&program), HashMap::new(), Staging::default());
        Ok(Self {
            context,
            program,
            capacity,
            checker,
            lowerer,
            vectors,
            recordings,
            buffers,
            staging,
            uploader: None,
        })
    }

    /// The buffers of `pool`, each with the bytes that it has for a page or slot.
    fn members(&self, pool: Pool) -> Vec<(Resource, u64)> {
        match pool {
            Pool::Slots => {
                self.program.states().map(|(id, &size)| (Resource::State(id), 4 * u64::from(size))).collect()
            }
            Pool::Pages(group) => {
                let caches = self.program.caches().filter(|(_, cache)| cache.group == group);
                caches.map(|(id, cache)| (Resource::Cache(id), cache.page_bytes())).collect()
            }
        }
    }

    fn grow(&mut self, pool: Pool, size: u32) -> Result<()> {
        if size > self.limit(pool) {
            return Err(Error::OutOfMemory(format!(
                "{size} of {pool:?}, as this GPU can bind {}",
                self.limit(pool)
            )));
        }
        if size > self.checker.size(pool) {
            // Recordings hold on to the old buffers, which should go one by one as the new ones come.
            self.recordings.clear();
            for (resource, bytes) in self.members(pool) {
                self.buffers.ensure(resource, bytes * u64::from(size))?;
            }
            self.checker.grown(pool, size);
        }
        Ok(())
    }

    /// WebGPU cannot copy within a buffer, so each page or slot goes through another.
    fn encode_copies(&mut self, copies: &[Transfer]) -> Result<wgpu::CommandBuffer> {
        let mut encoder = self.context.device.encoder();
        for copy in copies {
            let members = self.members(copy.pool);
            self.buffers
                .ensure(Resource::Transit, members.iter().map(|(_, bytes)| *bytes).max().unwrap_or(0))?;
            let transit = &self.buffers[Resource::Transit];
            for (resource, bytes) in members {
                let buffer = &self.buffers[resource];
                encoder.copy_buffer_to_buffer(buffer, u64::from(copy.from) * bytes, transit, 0, bytes);
                encoder.copy_buffer_to_buffer(transit, 0, buffer, u64::from(copy.to) * bytes, bytes);
            }
        }
        Ok(encoder.finish())
    }

    /// Makes sure that `bucket` has a recording on today's buffers.
    fn record(&mut self, bucket: Bucket, lowered: &Lowered) -> Result<()> {
        if !self.recordings.contains_key(&bucket) {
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
        }
        let is_full = self.recordings.len() >= KEPT_BUCKETS && !self.recordings.contains_key(&bucket);
        if self.buffers.take_replaced() || is_full {
            self.recordings.clear();
        }
        if !self.recordings.contains_key(&bucket) {
            let recording =
                self.context.pipelines.record(&lowered.dispatches, |resource| &self.buffers[resource])?;
            self.recordings.insert(bucket, recording);
        }
        Ok(())
    }

    /// Submits one step whose sequences end no longer than `depth`.
    fn run(&mut self, step: &Step, depth: u32) -> Result<Pending<Output>> {
        let context = self.context.clone();
        let mut commands = Vec::new();
        if !step.copies.is_empty() {
            commands.push(self.encode_copies(&step.copies)?);
        }
        if step.sequences.is_empty() {
            let done = context.device.submit(commands);
            return Ok(Box::pin(async { done.await.map(|()| Output::default()) }));
        }
        let bucket = Bucket::of(&self.program, step, depth);
        let lowered = self.lowerer.lower(bucket)?;
        step_tables::write(&context.device.queue, &mut self.buffers, step, &bucket)?;
        self.record(bucket, &lowered)?;
        let ticks = self.recordings[&bucket].encode_step(&context, step.repeats, &mut commands)?;

        // A part that is not wanted is empty, so that each has a fixed place.
        let (plan, record) = (&self.program[step.plan], self.capacity.repeats as usize + 1);
        let nothing = (&self.buffers[Resource::Drawn], 0..0);
        let rows_of = |value: Option<_>, wanted: bool| match value.filter(|_| wanted && step.selected() > 0) {
            Some(value) => (
                &self.buffers[Resource::Result(step.plan, value)],
                0..4 * u64::from(step.selected()) * u64::from(plan.width(value)),
            ),
            None => nothing.clone(),
        };
        let mut parts = vec![
            (
                nothing.0,
                0..if bucket.outputs.tokens { (4 * record * step.sequences.len()) as u64 } else { 0 },
            ),
            rows_of(plan.hidden(), step.read_hidden),
            rows_of(plan.logits(), step.read_logits),
            ticks.as_ref().map_or(nothing.clone(), |ticks| (ticks, 0..ticks.size())),
        ];
        let (guarded, guards): (Vec<_>, Vec<_>) = self.buffers.guarded().unzip();
        parts.extend(guards.into_iter().map(|buffer| (buffer, buffer.size() - GUARD_BYTES..buffer.size())));
        let words = self.staging.submit(&context.device, commands, &parts)?;

        let (draws, repeats): (Vec<_>, _) =
            (step.sequences.iter().map(|s| s.draw.is_some()).collect(), step.repeats as usize);
        Ok(Box::pin(async move {
            let mut parts = words.await?.into_iter();
            let [records, hidden, logits, ticks] = std::array::from_fn(|_| parts.next().unwrap_or_default());
            let intact = |words: &Vec<u32>| words.iter().all(|word| word.to_le_bytes() == [POISON; 4]);
            if let Some((resource, _)) = guarded.iter().zip(parts).find(|(_, guard)| !intact(guard)) {
                return Err(Error::Device(format!("a kernel wrote past the end of {resource:?}")));
            }
            let period = context.device.queue.get_timestamp_period();
            context.timings.add(&lowered.dispatches, &bytemuck::pod_collect_to_vec(&ticks), period);
            let drawn = |(index, &draws): (usize, &bool)| {
                if draws {
                    readback::drawn(&records[index * record..][..record], repeats)
                } else {
                    Drawn::default()
                }
            };
            let drawn = draws.iter().enumerate().map(drawn).collect();
            Ok(Output { drawn, hidden: bytemuck::cast_vec(hidden), logits: bytemuck::cast_vec(logits) })
        }))
    }
}

impl Runner for GpuRunner {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        let device = &self.context.device;
        if let Err(error) = device.check().and_then(|()| self.checker.upload(weight, first_row, bytes.len()))
        {
            return Box::pin(ready(Err(error)));
        }
        self.vectors.upload(weight, bytes);
        let shards = self.lowerer.placement.shards(weight);
        if shards.is_empty() {
            return Box::pin(ready(Ok(())));
        }
        let total = || self.lowerer.placement.buffers.iter().map(|(bytes, _)| bytes).sum();
        let uploader = self.uploader.get_or_insert_with(|| Uploader::new(device, total()));
        let send = || uploader.send(&self.buffers, &self.program[weight], shards, first_row, bytes);
        let (earlier, verdict) = device.guarded("the upload of the weights", send);
        Box::pin(async {
            verdict.await?;
            if let Some(earlier) = earlier? { earlier.await } else { Ok(()) }
        })
    }

    fn limit(&self, pool: Pool) -> u32 {
        let largest = self.members(pool).into_iter().map(|(_, bytes)| bytes).max().unwrap_or(1);
        (self.buffers.limit() / largest) as u32
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        let device = self.context.device.clone();
        let (grown, verdict) =
            device.guarded("the cache", || device.check().and_then(|()| self.grow(pool, size)));
        Box::pin(async { grown.and(verdict.await) })
    }

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        let device = self.context.device.clone();
        let (pending, verdict) = device.guarded("a step", || {
            device.check()?;
            let depths = self.checker.submit(steps)?;
            self.uploader = None;
            steps.iter().zip(depths).map(|(step, depth)| self.run(step, depth)).collect::<Result<Vec<_>>>()
        });
        Box::pin(async {
            let (pending, mut outputs) = (pending?, Vec::new());
            verdict.await?;
            for output in pending {
                outputs.push(output.await?);
            }
            Ok(outputs)
        })
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        let end = |sequence: &weftline_kernels::Sequence| match &sequence.input {
            weftline_kernels::Input::Tokens { position, ids } => position.saturating_add(ids.len() as u32),
            weftline_kernels::Input::Drawn => {
                sequence.pages.first().map_or(1, |table| table.len() as u32 * weftline_kernels::PAGE_TOKENS)
            }
        };
        let depth = step.sequences.iter().map(end).max().unwrap_or(1).min(weftline_kernels::MAX_SIZE);
        let lowered = self.lowerer.lower(Bucket::of(&self.program, step, depth))?;
        Ok(lowered
            .dispatches
            .iter()
            .map(|dispatch| format!("{} in {:?} workgroups", dispatch.label, dispatch.grid))
            .collect())
    }

    fn memory_in_use(&self) -> u64 {
        self.buffers.bytes()
    }
}
