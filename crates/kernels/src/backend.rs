use std::sync::Arc;

use crate::{BoxFuture, KvCacheGroupId, MaybeSend, Op, Output, Plan, Program, Result, Rows, Step, WeightId};

/// Work that has been handed to a device. It borrows nothing, so more can be handed over meanwhile.
/// Natively, polling it may block until the device is done, so drive it on a thread of its own.
pub type Pending<T> = BoxFuture<'static, Result<T>>;

/// A device that can run programs.
pub trait Backend: MaybeSend {
    /// What the device is, and how it likes to be fed.
    fn device(&self) -> &Device;

    /// Prepares `program` and allocates its weights. Pools begin empty. If some step within `capacity` would
    /// exceed a limit of the device, it fails with [`Error::Unsupported`](crate::Error::Unsupported).
    fn compile(
        &self,
        program: Arc<Program>,
        capacity: Capacity,
        precision: Precision,
    ) -> Result<Box<dyn Runner>>;
}

/// A compiled program. Its calls take effect in the order in which they are made, whenever their
/// futures are polled. Dropping it frees all of its memory and threads.
pub trait Runner: MaybeSend {
    /// Takes whole rows of a weight, in the weight's own format. Each weight's rows must come in order,
    /// and all of them before the first step. Awaiting each upload bounds the memory for staging.
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()>;

    /// The size beyond which `pool` cannot grow, however much memory is free.
    fn limit(&self, pool: Pool) -> u32;

    /// Grows `pool` to at least `size` pages or state slots, keeping their contents. Unlike the other calls, it may do
    /// nothing until its future is polled. After a failure the pool has its old size and contents.
    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>>;

    /// Frees all pages or state slots of `pool`, which is then empty until it is reserved again. Every submission
    /// must have finished.
    fn release(&mut self, pool: Pool);

    /// Runs `steps` in order, and gives the output of each. If one is invalid, none runs.
    ///
    /// After any other failure, such as a lack of memory, some of the steps may have run, and submissions that
    /// are already pending may fail too. Every slot forgets its token and sampler, but the runner stays usable
    /// unless the device is lost.
    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>>;

    /// The kernels that `step` would run, a line each. Its indices are not checked.
    fn explain(&mut self, step: &Step) -> Result<Vec<String>>;

    /// The bytes that it holds now.
    fn memory_in_use(&self) -> u64;
}

/// Describes a backend's device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// For people to read.
    pub name: String,
    /// The bytes that are free for a model, if known.
    pub memory: Option<u64>,
    /// The most bytes that all rows of one value may take in a step, if the device limits the size of a buffer.
    pub max_value_bytes: Option<u64>,
    /// The rows that a prefill step should have: enough to be fast, and few enough to be short.
    pub prefill_tokens: u32,
    /// How many decode repeats are worth one submission.
    pub decode_steps: u32,
    /// Whether it works while the host does, so that the next step should be submitted early.
    pub overlaps: bool,
}

impl Device {
    /// A device of unknown memory that computes on the calling thread, one token a step.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            memory: None,
            max_value_bytes: None,
            prefill_tokens: 256,
            decode_steps: 1,
            overlaps: false,
        }
    }

    /// The most token rows or selected rows that a [`Capacity`] for `program` should ask for, so that its widest
    /// value stays within [`max_value_bytes`](Self::max_value_bytes).
    pub fn max_rows(&self, program: &Program, rows: Rows) -> u32 {
        let Some(max_bytes) = self.max_value_bytes else { return u32::MAX };
        let mut widest = 1;
        for (_, plan) in program.plans() {
            for (value, _) in plan.ops().filter(|&(value, _)| plan.rows(value) == rows) {
                widest = widest.max(plan.width(value));
            }
        }
        let count = u32::try_from(max_bytes / (4 * u64::from(widest))).unwrap_or(u32::MAX);
        // A backend may round the rows of a step up to a power of two.
        1 << count.max(1).ilog2()
    }
}

/// The largest step that a runner must take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Tokens in one pass.
    pub tokens: u32,
    /// Selected rows.
    pub selected: u32,
    /// Slots, and so sequences.
    pub slots: u32,
    /// Repeats.
    pub decode_steps: u32,
}

impl Capacity {
    /// The most tokens in one pass of `plan`: its rows must also fit the buffers that it stores to and loads from.
    pub fn rows_for(&self, program: &Program, plan: &Plan) -> u32 {
        let mut rows = self.tokens;
        for (_, op) in plan.ops() {
            match *op {
                Op::Store { buffer, .. } => rows = rows.min(program[buffer].rows),
                Op::Load { buffer } => rows = rows.min(program[buffer].rows.saturating_mul(self.slots)),
                _ => {}
            }
        }
        rows
    }
}

/// Memory that grows with use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    /// The pages of a cache group.
    Pages(KvCacheGroupId),
    /// The state slots of recurrent state.
    StateSlots,
}

/// How matmuls may round their inputs. Sums are always f32, and any backend may be more exact than is asked.
/// A program is compiled with one precision, which [`Step::exact`] overrides for a single step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// With quantized weights, they may round each run of 32 inputs to the nearest multiple of 1/127 of their
    /// largest magnitude. With many rows, any product may round its factors to f16.
    #[default]
    Fast,
    /// They multiply in f32.
    Exact,
}
