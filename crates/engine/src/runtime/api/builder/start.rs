//! From a loaded model to a handle and its loop.

use std::fmt;
use std::sync::Arc;

use weftline_kernels::{BoxFuture, Runner};

use crate::runtime::api::Model;
use crate::runtime::driver::Driver;
use crate::runtime::inbox::Inbox;
use crate::runtime::memory::Memory;
use crate::runtime::schedule::{Limits, Scheduler};
use crate::runtime::speculate::{SmallModel, Speculator};
use crate::{Engine, EngineBuilder, Result, Speculate};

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

impl fmt::Debug for Runners {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runners").finish_non_exhaustive()
    }
}

impl EngineBuilder {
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
}
