//! The steps, memory and context that follow from an engine's options.

use weftline_kernels::{Capacity, MAX_SIZE, PAGE_TOKENS, Plan, Pool, Value};

use crate::runtime::ENDLESS_LENGTH;
use crate::runtime::memory::Layout;
use crate::runtime::schedule::Limits;
use crate::runtime::speculate::Speculator;
use crate::{EngineBuilder, Error, MemoryEstimate, Result};

/// Rows of logits in one step, unless there are more sequences. Each costs four bytes a vocabulary entry.
const SELECTED_ROWS: u32 = 64;
const MAX_PARALLEL: u32 = 1024;

impl EngineBuilder {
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

    pub(super) fn limits(&self) -> Limits {
        let plan = self.program.plans().find(|&(id, _)| id == self.plan).map(|(_, plan)| plan);
        let width =
            |of: fn(&Plan) -> Option<Value>| plan.and_then(|plan| Some(plan.width(of(plan)?))).unwrap_or(0);
        let lanes = self.parallel.clamp(1, MAX_PARALLEL);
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

    pub(super) fn layout(&self) -> Layout {
        let draft = self.small_model.as_ref().map(|model| model.layout());
        Layout::new(&self.program, self.capacity()).beside(draft)
    }

    /// The longest sequence that must fit, if that is not left to the engine.
    fn wanted(&self) -> Option<u32> {
        self.kept.map(|_| ENDLESS_LENGTH).or(self.context)
    }

    pub(super) fn fit(&self, layout: &Layout, limit: impl Fn(Pool) -> u32) -> Result<u32> {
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
        let (context, parallel) = (self.context.unwrap_or(self.context_length), self.parallel);
        let fault = if !(1..=MAX_SIZE).contains(&context) {
            format!("the context must be from 1 to {MAX_SIZE} tokens, not {context}")
        } else if !(1..=MAX_PARALLEL).contains(&parallel) {
            format!("the number of parallel requests must be from 1 to {MAX_PARALLEL}, not {parallel}")
        } else if self.limits().vocabulary == 0 {
            format!("the program has no {:?} that gives logits", self.plan)
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}
