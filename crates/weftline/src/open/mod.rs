//! From a name to a running engine.

#[cfg_attr(not(target_family = "wasm"), path = "thread.rs")]
#[cfg_attr(target_family = "wasm", path = "local.rs")]
mod platform;
#[cfg(feature = "hub")]
pub(crate) mod remote;
mod text;

use std::ops::ControlFlow;

use weftline_engine::{Blueprint, Checkpoint, Engine, EngineBuilder, ModelError, Runners};
use weftline_kernels::BoxFuture;

#[cfg(not(target_family = "wasm"))]
pub use self::platform::Opening;
pub(crate) use self::platform::Worker;
pub(crate) use self::text::Text;
use crate::cancel::Flag;
use crate::device::Site;
use crate::source::Found;
use crate::{Builder, Device, Error, LoadProgress, ModelSource, Result, Settings};

/// All of a model but the thread that drives it.
pub(crate) struct Loaded {
    pub engine: Engine,
    pub text: Text,
    pub device: Device,
    #[cfg(feature = "gpu")]
    pub gpu: Option<weftline_backend_wgpu::Gpu>,
    pub info: crate::decide::ModelInfo,
    /// Whether decisions run at exact precision, whatever the precision of generation.
    pub decides_exactly: bool,
    pub defaults: Settings,
    pub vocabulary: u32,
    pub hidden_size: u32,
    pub trained_context: u32,
}

/// Gives the model and its engine's loop.
async fn load(
    mut builder: Builder,
    source: ModelSource,
    stop: &Flag,
) -> Result<(Loaded, BoxFuture<'static, ()>)> {
    let (checkpoint, draft) = builder.fetch(source, stop).await?;
    let draft = draft.as_ref();
    let blueprint = builder.blueprint(&checkpoint, draft)?;

    // A large tokenizer takes as long to build as the weights take to upload.
    let template = builder.template.take();
    let read_text = || Text::read(&checkpoint, draft, template.as_deref()).inspect_err(|_| stop.raise());
    let (text, installed) =
        platform::beside(read_text, builder.install(&checkpoint, draft, &blueprint, stop)).await?;
    let text = text?;
    let (site, engine, runners) = installed?;

    #[cfg(target_family = "wasm")]
    let engine = builder.pause.take().into_iter().fold(engine, EngineBuilder::between_steps);
    let (engine, engine_loop) = engine.tokenizer(text.tokenizer.clone()).start(runners)?;
    let loaded = Loaded {
        engine,
        text,
        #[cfg(feature = "gpu")]
        gpu: site.gpu().cloned(),
        device: site.device,
        info: crate::decisions::info(&checkpoint, &blueprint, builder.options.quantize),
        decides_exactly: !builder.options.is_precision_given,
        defaults: checkpoint.sampling_defaults(),
        vocabulary: blueprint.vocabulary(),
        hidden_size: blueprint.hidden_size(),
        trained_context: blueprint.context_length(),
    };
    Ok((loaded, engine_loop))
}

impl Builder {
    /// Gives the model's files and its draft's. Neither is downloaded if the headers show that they could
    /// not run here.
    async fn fetch(&mut self, source: ModelSource, stop: &Flag) -> Result<(Checkpoint, Option<Checkpoint>)> {
        let model = self.finder.find(source)?;
        let draft = self.find_draft()?;
        if draft.iter().chain([&model]).any(|found| found.download_bytes().is_some())
            && let Ok(headers) = &model.headers
            && let Ok(draft) = draft.as_ref().map(|draft| draft.headers.as_ref()).transpose()
        {
            let blueprint = self.blueprint(headers, draft)?;
            Text::read(headers, draft, self.template.as_deref())?;
            self.device.given = Some(self.device.place(&blueprint, &self.options).await?.0);
        }
        Ok((self.download(model, stop)?, draft.map(|draft| self.download(draft, stop)).transpose()?))
    }

    #[cfg_attr(not(feature = "hub"), allow(unused_variables, reason = "every model is local"))]
    fn download(&mut self, found: Found, stop: &Flag) -> Result<Checkpoint> {
        #[cfg(feature = "hub")]
        if let Some(model) = found.remote {
            let path = model.download(|weftline_hub::Progress { done, total, waiting, .. }| {
                self.report(LoadProgress::Download { done, total, waiting }, stop)
            })?;
            return Ok(Checkpoint::open(path)?);
        }
        found.headers
    }

    /// Finds a device for the model, and puts the weights on it.
    async fn install(
        &mut self,
        checkpoint: &Checkpoint,
        draft: Option<&Checkpoint>,
        blueprint: &Blueprint,
        stop: &Flag,
    ) -> Result<(Site, EngineBuilder, Runners)> {
        loop {
            let (site, _) = self.device.place(blueprint, &self.options).await?;
            let engine = self.options.engine(blueprint, site.backend().device());
            let capacity = engine.capacity();
            let precision = self.options.precision;
            let report = |done, total| self.report(LoadProgress::Upload { done, total }, stop);
            let loaded = blueprint.load(checkpoint, draft, site.backend(), capacity, precision, report).await;
            let of_the_device = |error| match error {
                ModelError::Backend(error) => Error::from(error),
                other => other.into(),
            };
            match loaded.map_err(of_the_device) {
                Ok(runners) => return Ok((site, engine, runners)),
                // Not every GPU tells how much memory it has.
                Err(error) => self.device.given = Some(self.device.fall_back(site, error)?),
            }
        }
    }

    fn report(&mut self, progress: LoadProgress, stop: &Flag) -> ControlFlow<()> {
        if let Some(observer) = &mut self.observer {
            observer(progress);
        }
        if stop.is_raised() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
