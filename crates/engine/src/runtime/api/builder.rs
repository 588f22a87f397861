use std::sync::Arc;

use weftline_kernels::{BoxFuture, Capacity, Device, MAX_SIZE, MaybeSend, PlanId, Program, Runner};
use weftline_tokenize::Tokenizer;

use crate::runtime::driver::Driver;
use crate::runtime::inbox::Inbox;
use crate::runtime::memory::{Layout, Memory};
use crate::runtime::schedule::{Limits, Scheduler};
use crate::{Engine, Error, MemoryEstimate, Result};

/// Rows of logits in one step, unless there are more sequences. Each costs four bytes a vocabulary entry.
const SELECTED_ROWS: u32 = 64;
const MAX_SEQUENCES: u32 = 1024;

/// The options of an [`Engine`]. Compile the program for its [`capacity`](Self::capacity), upload the
/// weights, and then [`start`](Self::start) it.
#[must_use]
pub struct EngineBuilder {
    program: Arc<Program>,
    plan: PlanId,
    context_length: u32,
    device: Device,
    tokenizer: Option<Tokenizer>,
    context: Option<u32>,
    sequences: u32,
    queue: usize,
    cache_budget: Option<u64>,
    pause: Option<Box<dyn Pause>>,
}

/// What requests are checked against.
pub(crate) struct Model {
    pub context: u32,
    pub vocabulary: u32,
    /// 0 if the plan has no hidden states.
    pub hidden_size: u32,
    pub tokenizer: Option<Tokenizer>,
}

pub(crate) trait Pause: FnMut() -> BoxFuture<'static, ()> + MaybeSend {}

impl<F: FnMut() -> BoxFuture<'static, ()> + MaybeSend> Pause for F {}

impl EngineBuilder {
    pub(super) fn new(program: Arc<Program>, plan: PlanId, context_length: u32, device: Device) -> Self {
        Self {
            program,
            plan,
            context_length: context_length.min(MAX_SIZE),
            device,
            tokenizer: None,
            context: None,
            sequences: 32,
            queue: 1024,
            cache_budget: None,
            pause: None,
        }
    }

    /// Gives replies their text, end tokens and stop strings. Without one they are only ids.
    pub fn tokenizer(mut self, tokenizer: Tokenizer) -> Self {
        self.tokenizer = Some(tokenizer);
        self
    }

    /// The most tokens in a prompt and its reply. It is an error if they cannot fit in memory. By default
    /// it is the model's own length, cut to what memory allows. It may be set beyond that length.
    pub fn context(mut self, tokens: u32) -> Self {
        self.context = Some(tokens);
        self
    }

    /// The most requests in one step, from 1 to 1024; 32 by default.
    pub fn sequences(mut self, count: u32) -> Self {
        self.sequences = count;
        self
    }

    /// How many more requests may wait before calls fail with [`Error::QueueFull`]; 1024 by default.
    pub fn queue(mut self, count: usize) -> Self {
        self.queue = count;
        self
    }

    /// The most bytes that the prefix cache holds. By default it is 1 GiB, or twice the longest sequence
    /// so far if that is more. The cache always gives way to running requests.
    pub fn cache_budget(mut self, bytes: u64) -> Self {
        self.cache_budget = Some(bytes);
        self
    }

    /// Awaits a future from `pause` after each step. In a browser, it should yield to the event loop.
    pub fn between_steps(
        mut self,
        pause: impl FnMut() -> BoxFuture<'static, ()> + MaybeSend + 'static,
    ) -> Self {
        self.pause = Some(Box::new(pause));
        self
    }

    /// What to compile the program for.
    pub fn capacity(&self) -> Capacity {
        let (lanes, chunk) = (self.sequences.clamp(1, MAX_SEQUENCES), self.device.prefill_rows.max(1));
        // However many sequences decode, half a chunk is left for prompts.
        let rows = chunk.max(lanes + chunk.div_ceil(2));
        Capacity {
            rows,
            selected: lanes.max(SELECTED_ROWS).min(rows),
            lanes,
            repeats: self.device.repeats.max(1),
        }
    }

    /// The memory that the model will need. It takes no weights and no runner.
    pub fn estimate(&self) -> MemoryEstimate {
        self.layout().estimate(self.context.unwrap_or(self.context_length))
    }

    /// The context that the device's memory allows, or the error that [`start`](Self::start) would give
    /// for it. Call it before a long load; the runner's own limits may still lower it.
    pub fn fitted_context(&self) -> Result<u32> {
        self.validate()?;
        self.layout().fit(self.context, self.context_length, self.device.memory, |_| u32::MAX)
    }

    /// Takes a runner that has all its weights, and returns the handle and the engine's loop.
    ///
    /// Nothing runs unless the loop is polled. Natively that blocks, so give it a thread. It ends, and frees
    /// the runner, when the last handle, task and generation are gone, or when the device is lost.
    pub fn start(self, runner: Box<dyn Runner>) -> Result<(Engine, BoxFuture<'static, ()>)> {
        self.validate()?;
        let (layout, capacity, free) = (self.layout(), self.capacity(), self.device.memory);
        let context = layout.fit(self.context, self.context_length, free, |pool| runner.limit(pool))?;
        let ceilings = layout.ceilings(context, free, |pool| runner.limit(pool));

        let plan = &self.program[self.plan];
        let [vocabulary, hidden_size] =
            [plan.logits(), plan.hidden()].map(|v| v.map_or(0, |v| plan.width(v)));
        let chunk = self.device.prefill_rows.max(1);
        let limits = Limits { plan: self.plan, capacity, chunk, vocabulary, hidden_size };
        let scheduler = Scheduler::new(limits, Memory::new(&layout, &ceilings, self.cache_budget));
        let inbox = Arc::new(Inbox::new(self.queue.saturating_add(capacity.lanes as usize)));
        let driver = Driver::new(runner, scheduler, inbox.clone(), self.device.overlaps, self.pause);
        let model = Model { context, vocabulary, hidden_size, tokenizer: self.tokenizer };
        Ok((Engine::new(inbox, model), Box::pin(driver.run())))
    }

    fn layout(&self) -> Layout {
        Layout::new(&self.program, self.capacity())
    }

    fn validate(&self) -> Result<()> {
        let (context, sequences) = (self.context.unwrap_or(self.context_length), self.sequences);
        let fault = if !(1..=MAX_SIZE).contains(&context) {
            format!("the context must be from 1 to {MAX_SIZE} tokens, not {context}")
        } else if !(1..=MAX_SEQUENCES).contains(&sequences) {
            format!("the number of sequences must be from 1 to {MAX_SEQUENCES}, not {sequences}")
        } else if !self.program.plans().any(|(id, plan)| id == self.plan && plan.logits().is_some()) {
            format!("the program has no {:?} that gives logits", self.plan)
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}
