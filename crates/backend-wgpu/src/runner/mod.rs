//! The GPU's [`Runner`]: the buffers of a compiled program, and a recording for each size of step that it has run.

mod outputs;
mod pools;
#[cfg(not(target_arch = "wasm32"))]
mod precompile;
mod receipts;
mod recordings;
mod sampled;
mod submission;
mod submitter;
#[cfg(not(target_arch = "wasm32"))]
mod transfers;

use std::future::ready;
use std::sync::{Arc, OnceLock};

use weftline_kernels::{
    BoxFuture, Capacity, Checker, Error, MAX_SIZE, Output, PAGE_TOKENS, Pending, Pool, Precision, Program,
    Result, Runner, Sequence, Step, StoredRows, WeightId,
};
#[cfg(not(target_arch = "wasm32"))]
use weftline_kernels::{BufferId, MatrixRows, VisitRows};
use weftline_shaders::shared::{Sampler, Slot};

use self::receipts::Receipts;
use self::recordings::Recordings;
use self::sampled::records_bytes;
use crate::adjustments::AdjustmentTable;
use crate::buffers::Buffers;
use crate::context::Context;
use crate::lower::{Bucket, Lowered, Lowerer, kept_buckets};
use crate::pace::Pace;
use crate::readback::Staging;
use crate::resource::Resource;
use crate::rules::Rules;
use crate::upload::Uploader;
use crate::weights::{Placement, Vectors};

pub struct GpuRunner {
    context: Arc<Context>,
    program: Arc<Program>,
    capacity: Capacity,
    /// The precision of steps that do not ask to be exact.
    precision: Precision,
    checker: Checker,
    lowerer: Lowerer,
    vectors: Vectors,
    recordings: Recordings,
    /// The buffers that all steps share.
    buffers: Buffers,
    /// For each index in a submission, the buffers that only the step at that index uses.
    step_buffers: Vec<Buffers>,
    adjustments: AdjustmentTable,
    staging: Staging,
    pace: Pace,
    /// Exists from the first step on, unless the API itself reports a command buffer that failed.
    receipts: Option<Receipts>,
    /// The status of the allocations made at load. A browser reports it late, so the first upload awaits it.
    allocated: Option<Pending<()>>,
    /// The first failure that the device reported after its submission had returned, since the last recovery.
    late_failure: Arc<OnceLock<Error>>,
    /// Exists from the first upload until the first step.
    uploader: Option<Uploader>,
    /// Exists once a split model has streamed weights through this runner.
    #[cfg(not(target_arch = "wasm32"))]
    stream: Option<transfers::WeightStream>,
    /// Those of the program's buffers that are in host memory.
    #[cfg(replay)]
    mapped: transfers::MappedBuffers,
    #[cfg(not(target_arch = "wasm32"))]
    precompiler: Option<precompile::Precompiler>,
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
        let mut lowerer = Lowerer::new(program.clone(), context.capabilities.clone(), rules, capacity)?;
        let mut buffers = Buffers::new(&context.device, &context.capabilities, &context.options);
        let limit = buffers.limit();
        let adjustments =
            AdjustmentTable::new(&program, capacity.slots, limit.min(context.capabilities.shard));

        // A step's other tables are smaller than these, except its block tables, which `pool_limit` bounds.
        let need =
            lowerer.largest_need(precision)?.max(adjustments.largest_need()).max(records_bytes(capacity));
        if need > limit {
            let Capacity { tokens, selected, .. } = capacity;
            return Err(Error::Unsupported(format!(
                "a step of {tokens} tokens with {selected} rows of logits needs {need} bytes in one buffer, but this \
                 GPU binds at most {limit}; run fewer requests in parallel"
            )));
        }

        #[cfg(replay)]
        let mapped = transfers::map_buffers(&context, &program, capacity, &mut buffers)?;
        let allocate = || allocate_at_load(&mut buffers, &program, &lowerer.placement, capacity);
        let (result, allocated) = context.device.catch_errors("the weights", allocate);
        result?;
        Ok(Self {
            capacity,
            precision,
            checker,
            lowerer,
            vectors: Vectors::new(&program),
            recordings: Recordings::new(kept_buckets(&program)),
            buffers,
            step_buffers: Vec::new(),
            adjustments,
            staging: Staging::new(context.capabilities.shard),
            pace: Pace::new(context.kind),
            receipts: None,
            allocated: Some(allocated),
            late_failure: Arc::default(),
            uploader: None,
            #[cfg(not(target_arch = "wasm32"))]
            stream: None,
            #[cfg(replay)]
            mapped,
            #[cfg(not(target_arch = "wasm32"))]
            precompiler: None,
            context,
            program,
        })
    }

    /// Lowers `step` without running it or checking its indices.
    fn lower_for_inspection(&mut self, step: &Step) -> Result<Arc<Lowered>> {
        self.checker.plan(step)?;
        let end = |sequence: &Sequence| match sequence.input.position() {
            Some(position) => position.saturating_add(sequence.input.tokens()),
            None => sequence.block_tables.first().map_or(1, |table| table.len() as u32 * PAGE_TOKENS),
        };
        let depth = step.sequences.iter().map(end).max().unwrap_or(1).min(MAX_SIZE);
        self.lowerer.lower(Bucket::of(&self.program, self.precision, step, depth, 1))
    }

    /// Checks `steps` and hands them to the queue. Returns the pending outputs of each submission that this takes.
    fn enqueue(&mut self, steps: &[Step]) -> Result<Vec<Pending<Vec<Output>>>> {
        self.context.device.check()?;
        if let Some(error) = self.late_failure.get().cloned() {
            self.recover(&error);
        }
        let depths = self.checker.submit(steps)?;
        self.uploader = None;
        let mut submissions = Vec::new();
        for range in submission::split_into_submissions(steps) {
            match self.run(&steps[range.clone()], &depths[range]) {
                Ok(outputs) => submissions.push(outputs),
                Err(error) => {
                    drop(submissions);
                    self.recover(&error);
                    return Err(error);
                }
            }
        }
        Ok(submissions)
    }

    fn send_weights(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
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
        let stored = StoredRows { weight: &self.program[weight], first_row, bytes };
        let rows = first_row..first_row + (bytes.len() / stored.weight.row_bytes()) as u32;
        let send = || uploader.send(&self.buffers, shards, &stored, rows);
        let (previous_upload, status) = device.catch_errors("the upload of the weights", send);
        Box::pin(async {
            status.await?;
            if let Some(previous_upload) = previous_upload? {
                previous_upload.await?;
            }
            Ok(())
        })
    }
}

/// Allocates the buffers whose size no step changes.
fn allocate_at_load(
    buffers: &mut Buffers,
    program: &Program,
    placement: &Placement,
    capacity: Capacity,
) -> Result<()> {
    // Largest first, so that small buffers fill the gaps in the allocator's blocks.
    let mut sizes: Vec<_> = placement.buffers.iter().copied().enumerate().collect();
    sizes.sort_by_key(|&(_, (bytes, _))| std::cmp::Reverse(bytes));
    for (index, (bytes, first)) in sizes {
        buffers.add_fixed(Resource::Weights(index), &format!("`{}`", program[first].name), bytes)?;
    }
    let slots = u64::from(capacity.slots);
    buffers.ensure(Resource::Slots, slots * size_of::<Slot>() as u64)?;
    buffers.ensure(Resource::Samplers, slots * size_of::<Sampler>() as u64)?;
    for (id, buffer) in program.buffers() {
        let rows = u64::from(buffer.rows.min(capacity.tokens));
        buffers.ensure(Resource::Buffer(id), rows * 4 * u64::from(buffer.width))?;
    }
    Ok(())
}

impl Runner for GpuRunner {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        let allocated = self.allocated.take();
        let sent = self.send_weights(weight, first_row, bytes);
        Box::pin(async {
            if let Some(allocated) = allocated {
                allocated.await?;
            }
            sent.await
        })
    }

    fn limit(&self, pool: Pool) -> u32 {
        self.pool_limit(pool)
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.grow(pool, size))
    }

    fn release(&mut self, pool: Pool) {
        self.free_pool(pool);
    }

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        let device = self.context.device.clone();
        let (submissions, status) = device.catch_errors("a step", || self.enqueue(steps));
        let late_failure = self.late_failure.clone();
        Box::pin(async move {
            let submissions = submissions?;
            // Steps that were queued behind a failed one fail with it, since they ran without its results.
            if let Err(error) = status.await {
                let _ = late_failure.set(error);
            }
            if let Some(error) = late_failure.get() {
                return Err(error.clone());
            }
            let mut outputs = Vec::new();
            for submission in submissions {
                let result = submission.await;
                outputs.extend(result.map_err(|error| late_failure.get_or_init(|| error).clone())?);
            }
            Ok(outputs)
        })
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn precompile(&mut self, plans: &[weftline_kernels::PlanId], sequences: u32, max_length: u32) {
        let capacity = Capacity { slots: sequences.clamp(1, self.capacity.slots), ..self.capacity };
        let max_length = max_length.min(MAX_SIZE);
        let mut buckets = Vec::new();
        for &plan in plans {
            buckets.extend(Bucket::for_generation(&self.program, plan, self.precision, capacity, max_length));
        }
        // Every plan runs in the first step, so none may wait for another's long contexts and large batches.
        buckets.sort_by_key(|bucket| (bucket.depth, bucket.sequences));
        let mut copies = std::collections::HashSet::new();
        let pages = self.program.kv_cache_groups().map(|(group, _)| Pool::Pages(group));
        for pool in pages.chain([Pool::StateSlots]) {
            copies.extend(self.lower_copies(pool, 1).dispatches.into_iter().map(|dispatch| dispatch.shader));
        }
        let copies = copies.into_iter().collect();
        self.precompiler =
            precompile::Precompiler::start(self.context.clone(), &self.lowerer, copies, buckets);
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        let lowered = self.lower_for_inspection(step)?;
        Ok(lowered
            .dispatches
            .iter()
            .map(|dispatch| format!("{} in {:?} workgroups", dispatch.label, dispatch.grid))
            .collect())
    }

    fn multiplies_in_f16(&mut self, step: &Step) -> Result<bool> {
        let lowered = self.lower_for_inspection(step)?;
        Ok(lowered.dispatches.iter().any(|dispatch| dispatch.multiplies_in_f16))
    }

    fn memory_in_use(&self) -> u64 {
        self.step_buffers.iter().chain([&self.buffers]).map(Buffers::bytes).sum()
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn write_buffer(&mut self, buffer: BufferId, rows: &[f32]) -> Result<()> {
        self.write_rows(buffer, rows)
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn read_buffers(&mut self, buffers: &[BufferId], rows: u32, visit: &mut VisitRows) -> Result<()> {
        self.read_rows(buffers, rows, visit)
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn replace_matrix(&mut self, weight: WeightId, rows: &dyn MatrixRows) -> Result<()> {
        self.stream_matrix(weight, rows)
    }
}
