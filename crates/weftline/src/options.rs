//! From a builder's options to the engine's.

use weftline_engine::{Blueprint, BuildOptions, Checkpoint, Draft, EngineBuilder, ModelError};

use crate::{BackendKind, Builder, CacheType, Format, Precision, Result, Speculate};

/// The options that shape the program and the engine.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ModelOptions {
    pub context: Option<u32>,
    pub endless: bool,
    pub precision: Precision,
    /// Whether the user chose `precision`. It then applies to decisions too, which are otherwise exact.
    pub is_precision_given: bool,
    pub cache: Option<CacheType>,
    pub quantize: Option<Format>,
    pub looks_up: bool,
    pub speculate: Speculate,
    pub parallel: Option<u32>,
    pub queue: Option<usize>,
    pub cache_budget: Option<u64>,
}

impl Builder {
    pub(crate) fn blueprint(&self, checkpoint: &Checkpoint, draft: Option<&Checkpoint>) -> Result<Blueprint> {
        let ModelOptions { cache, quantize, context, endless, looks_up, speculate, .. } = self.options;
        let exact = self.device.kind == BackendKind::Reference;
        let cache = cache.unwrap_or(if exact { CacheType::F32 } else { CacheType::F16 });
        let options =
            BuildOptions::default().cache(cache).quantize(quantize).context(context).endless(endless);
        let looks_up = looks_up && speculate != Speculate::Off;
        Ok(match draft.map(Draft::Model).or(looks_up.then_some(Draft::Lookup)) {
            Some(draft) => Blueprint::with_draft(checkpoint, draft, &options),
            None if speculate == Speculate::On => {
                Err(ModelError::Options("speculation is on, but there is no draft; give one".into()))
            }
            None => Blueprint::new(checkpoint, &options),
        }?)
    }
}

impl ModelOptions {
    pub fn engine(&self, blueprint: &Blueprint, device: &weftline_kernels::Device) -> EngineBuilder {
        let mut engine = blueprint.engine(device).speculate(self.speculate);
        engine = self.context.into_iter().fold(engine, EngineBuilder::context);
        engine = self.parallel.into_iter().fold(engine, EngineBuilder::parallel);
        engine = self.queue.into_iter().fold(engine, EngineBuilder::queue);
        self.cache_budget.into_iter().fold(engine, EngineBuilder::cache_budget)
    }
}
