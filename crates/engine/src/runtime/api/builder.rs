use std::sync::Arc;

use weftline_kernels::{
    BoxFuture, Capacity, Device, MAX_SIZE, MaybeSend, PAGE_TOKENS, Plan, PlanId, Pool, Program, Runner, Value,
};
use weftline_tokenize::Tokenizer;

use crate::model::Drafting;
use crate::runtime::ENDLESS_LENGTH;
use crate::runtime::driver::Driver;
use crate::runtime::inbox::Inbox;
use crate::runtime::memory::{Budget, Layout, Memory};
use crate::runtime::schedule::{Limits, Scheduler};
use crate::runtime::speculate::{SmallModel, Speculator};
use crate::{Blueprint, Engine, Error, MemoryEstimate, Result, Speculate};

/// Rows of logits in one step, unless there are more sequences. Each costs four bytes a vocabulary entry.
const SELECTED_ROWS: u32 = 64;
const MAX_SEQUENCES: u32 = 1024;

/// A model's compiled program with all its weights, and a small draft model's if it has one.
#[non_exhaustive]
pub struct Runners {
    /// The model's.
    pub target: Box<dyn Runner>,
    /// The small draft model's.
    pub draft: Option<Box<dyn Runner>>,
}

impl From<Box<dyn Runner>> for Runners {
    fn from(target: Box<dyn Runner>) -> Self {
        Self { target, draft: None }
    }
}

/// The options of an [`Engine`]. [Load](Blueprint::load) the model for its [`capacity`](Self::capacity),
/// and then [`start`](Self::start) it.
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
    cache_budget: Budget,
    /// The tokens that attention sees, in endless mode.
    kept: Option<u32>,
    drafting: Option<Arc<Drafting>>,
    small_model: Option<Box<EngineBuilder>>,
    speculate: Speculate,
    pause: Option<Box<dyn Pause>>,
}

/// What requests are checked against.
pub(crate) struct Model {
    pub context: u32,
    pub kept: Option<u32>,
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
            cache_budget: Budget::AtLeast(1 << 30),
            kept: None,
            drafting: None,
            small_model: None,
            speculate: Speculate::default(),
            pause: None,
        }
    }

    pub(crate) fn from_blueprint(model: &Blueprint, device: &Device) -> Self {
        let small = |model| {
            // Each round leaves a rejected branch in a draft model's cache, so that cache is kept small.
            let builder = Self::from_blueprint(model, device).sequences(1);
            let checkpoint = builder.layout().estimate(2 * PAGE_TOKENS).sequence;
            Box::new(Self { cache_budget: Budget::AtLeast(4 * checkpoint), ..builder })
        };
        Self {
            kept: model.kept,
            drafting: model.drafting.clone(),
            small_model: model.small_model().map(small),
            ..Self::new(model.program().clone(), model.plan(), model.context_length(), device.clone())
        }
    }

    /// Gives replies their text, end tokens and stop strings. Without one they are only ids.
    pub fn tokenizer(mut self, tokenizer: Tokenizer) -> Self {
        self.tokenizer = Some(tokenizer);
        self
    }

    /// The most tokens in a prompt and its reply. It is an error if they cannot fit in memory. By default
    /// it is the model's own length, cut to what memory allows. It may be set beyond that length.
    /// In endless mode the blueprint has settled it.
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
        self.cache_budget = Budget::Fixed(bytes);
        self
    }

    /// When to use the model's draft, if it has one.
    pub fn speculate(mut self, when: Speculate) -> Self {
        self.speculate = when;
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
        let Limits { lanes, chunk, selected, repeats, .. } = self.limits();
        // However many sequences decode, half a chunk is left for prompts.
        let rows = chunk.max(lanes + chunk.div_ceil(2));
        let plain = Capacity { rows, selected: selected.min(rows), lanes, repeats };
        self.drafting.as_deref().map_or(plain, |drafting| Speculator::capacity(drafting, plain))
    }

    /// The memory that the model will need. It takes no weights and no runner.
    pub fn estimate(&self) -> MemoryEstimate {
        let estimate = self.layout().estimate(self.wanted().unwrap_or(self.context_length));
        MemoryEstimate { context: self.kept.unwrap_or(estimate.context), ..estimate }
    }

    /// The context that the device's memory allows, or the error that [`start`](Self::start) would give
    /// for it. Call it before a long load; the runner's own limits may still lower it.
    pub fn fitted_context(&self) -> Result<u32> {
        self.fit(&self.layout(), |_| u32::MAX).map(|length| self.kept.unwrap_or(length))
    }

    /// Takes the loaded model, and returns the handle and the engine's loop.
    ///
    /// Nothing runs unless the loop is polled. Natively that blocks, so give it a thread. It ends, and frees
    /// the model, when the last handle, task and generation are gone, or when the device is lost.
    pub fn start(mut self, runners: impl Into<Runners>) -> Result<(Engine, BoxFuture<'static, ()>)> {
        let Runners { target: runner, draft } = runners.into();
        let (layout, limits) = (self.layout(), self.limits());
        let context = self.fit(&layout, |pool| runner.limit(pool))?;
        let ceilings = layout.ceilings(context, self.device.memory, |pool| runner.limit(pool));
        let scheduler = Scheduler::new(limits, Memory::new(&layout, &ceilings, self.cache_budget));

        let small_model = self.small_model.take().zip(draft).map(|(mut builder, runner)| {
            // The layout has set its memory aside. Beyond its own context it only drafts less well.
            (builder.device.memory, builder.context_length) = (None, context);
            builder.start(runner).map(|(engine, work)| SmallModel::new(engine, work, &limits))
        });
        let (when, small_model) = (self.speculate, small_model.transpose()?);
        let speculator = self
            .drafting
            .filter(|_| when != Speculate::Off)
            .map(|drafting| Speculator::new(&drafting, small_model, when, &limits, self.device.overlaps));

        let inbox = Arc::new(Inbox::new(self.queue.saturating_add(limits.lanes as usize)));
        let speculator = speculator.transpose()?;
        let driver =
            Driver::new(runner, scheduler, speculator, inbox.clone(), self.device.overlaps, self.pause);
        let Limits { vocabulary, hidden_size, .. } = limits;
        let model = Model { context, kept: self.kept, vocabulary, hidden_size, tokenizer: self.tokenizer };
        Ok((Engine::new(inbox, model), Box::pin(driver.run())))
    }

    fn limits(&self) -> Limits {
        let plan = self.program.plans().find(|&(id, _)| id == self.plan).map(|(_, plan)| plan);
        let width =
            |of: fn(&Plan) -> Option<Value>| plan.and_then(|plan| Some(plan.width(of(plan)?))).unwrap_or(0);
        let lanes = self.sequences.clamp(1, MAX_SEQUENCES);
        Limits {
            plan: self.plan,
            lanes,
            chunk: self.device.prefill_rows.max(1),
            selected: lanes.max(SELECTED_ROWS),
            repeats: self.device.repeats.max(1),
            vocabulary: width(Plan::logits),
            hidden_size: width(Plan::hidden),
        }
    }

    fn layout(&self) -> Layout {
        let draft = self.small_model.as_ref().map(|model| model.layout());
        Layout::new(&self.program, self.capacity()).beside(draft)
    }

    /// The longest sequence that must fit, if that is not left to the engine.
    fn wanted(&self) -> Option<u32> {
        self.kept.map(|_| ENDLESS_LENGTH).or(self.context)
    }

    fn fit(&self, layout: &Layout, limit: impl Fn(Pool) -> u32) -> Result<u32> {
        self.validate()?;
        match (layout.fit(self.wanted(), self.context_length, self.device.memory, limit), self.kept) {
            // A window holds a step more than its tokens.
            (Err(Error::ContextTooLarge { fits, .. }), Some(context)) => {
                let fits = fits.min(context).saturating_sub(self.capacity().rows + 3 * PAGE_TOKENS);
                Err(Error::ContextTooLarge { context, fits })
            }
            (fitted, _) => fitted,
        }
    }

    fn validate(&self) -> Result<()> {
        let (context, sequences) = (self.context.unwrap_or(self.context_length), self.sequences);
        let fault = if !(1..=MAX_SIZE).contains(&context) {
            format!("the context must be from 1 to {MAX_SIZE} tokens, not {context}")
        } else if !(1..=MAX_SEQUENCES).contains(&sequences) {
            format!("the number of sequences must be from 1 to {MAX_SEQUENCES}, not {sequences}")
        } else if self.limits().vocabulary == 0 {
            format!("the program has no {:?} that gives logits", self.plan)
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}
