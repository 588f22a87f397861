//! A compiled program: its buffers, and a recording for each size of step that it has seen.

mod answers;
mod submission;

use std::collections::HashMap;
use std::future::ready;
use std::ops::Range;
use std::sync::Arc;

use weftline_kernels::{
    BoxFuture, Capacity, Checker, Error, MAX_SIZE, Output, PAGE_TOKENS, Pending, Pool, Precision, Program,
    Result, Runner, Sequence, Step, WeightId,
};
use weftline_shaders::shared::{Lane, Sampler};

use crate::buffers::Buffers;
use crate::context::Context;
use crate::lower::{Bucket, Lowerer};
use crate::readback::Staging;
use crate::record::Recording;
use crate::resource::Resource;
use crate::rules::Rules;
use crate::weights::{Uploader, Vectors};

pub struct GpuRunner {
    context: Arc<Context>,
    program: Arc<Program>,
    capacity: Capacity,
    /// The precision of steps that do not ask to be exact.
    precision: Precision,
    checker: Checker,
    lowerer: Lowerer,
    vectors: Vectors,
    /// By the step's place in its submission, and its bucket.
    recordings: HashMap<(usize, Bucket), Recording>,
    buffers: Buffers,
    /// For each place in a submission, the buffers that its step has to itself.
    places: Vec<Buffers>,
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
        let lowerer = Lowerer::new(program.clone(), context.capabilities.clone(), rules, capacity)?;
        let mut buffers = Buffers::new(context.clone());
        // Largest first, so that small buffers fill the gaps in the allocator's blocks.
        let mut sizes: Vec<_> = lowerer.placement.buffers.iter().copied().enumerate().collect();
        sizes.sort_by_key(|&(_, (bytes, _))| std::cmp::Reverse(bytes));
        for (index, (bytes, first)) in sizes {
            buffers.add_fixed(Resource::Weights(index), &format!("`{}`", program[first].name), bytes)?;
        }
        let lanes = u64::from(capacity.lanes);
        buffers.ensure(Resource::Lanes, lanes * size_of::<Lane>() as u64)?;
        buffers.ensure(Resource::Samplers, lanes * size_of::<Sampler>() as u64)?;
        for (id, buffer) in program.buffers() {
            let rows = u64::from(buffer.rows.min(capacity.rows));
            buffers.ensure(Resource::Buffer(id), rows * 4 * u64::from(buffer.width))?;
        }
        let (vectors, recordings, staging) = (Vectors::new(&program), HashMap::new(), Staging::default());
        Ok(Self {
            context,
            program,
            capacity,
            precision,
            checker,
            lowerer,
            vectors,
            recordings,
            buffers,
            places: Vec::new(),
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
        if self.checker.reserve(pool, size)? > 0 {
            // Recordings hold on to the old buffers, which should go one by one as the new ones come.
            self.recordings.clear();
            for (resource, bytes) in self.members(pool) {
                self.buffers.ensure(resource, bytes * u64::from(size))?;
            }
            self.checker.grown(pool, size);
        }
        Ok(())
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
            let run = |part: Range<usize>| self.run(&steps[part.clone()], &depths[part]);
            let pending = submission::divide(steps).into_iter().map(run).collect::<Result<Vec<_>>>();
            pending.inspect_err(|_| self.checker.forget_lanes())
        });
        Box::pin(async {
            let (pending, mut outputs) = (pending?, Vec::new());
            verdict.await?;
            for part in pending {
                outputs.extend(part.await?);
            }
            Ok(outputs)
        })
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        self.checker.plan(step)?;
        let end = |sequence: &Sequence| match sequence.input.position() {
            Some(position) => position.saturating_add(sequence.input.rows()),
            None => sequence.pages.first().map_or(1, |table| table.len() as u32 * PAGE_TOKENS),
        };
        let depth = step.sequences.iter().map(end).max().unwrap_or(1).min(MAX_SIZE);
        let lowered = self.lowerer.lower(Bucket::of(&self.program, self.precision, step, depth))?;
        Ok(lowered
            .dispatches
            .iter()
            .map(|dispatch| format!("{} in {:?} workgroups", dispatch.label, dispatch.grid))
            .collect())
    }

    fn memory_in_use(&self) -> u64 {
        self.places.iter().chain([&self.buffers]).map(Buffers::bytes).sum()
    }
}
