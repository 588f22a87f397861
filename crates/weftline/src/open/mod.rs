//! From a name to a running engine.

#[cfg_attr(not(target_family = "wasm"), path = "thread.rs")]
#[cfg_attr(target_family = "wasm", path = "local.rs")]
mod platform;
#[cfg(feature = "hub")]
pub(crate) mod remote;
mod text;

use std::ops::ControlFlow;

use weftline_engine::{Blueprint, Checkpoint, Engine, EngineBuilder, ModelError};
use weftline_kernels::{BoxFuture, Runner};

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
    let checkpoint = match builder.finder.find(source)? {
        Found::Local(checkpoint) => *checkpoint,
        #[cfg(feature = "hub")]
        Found::Remote(model) => builder.download(&model, stop).await?,
    };
    let blueprint = builder.blueprint(&checkpoint)?;

    // A large tokenizer takes as long to build as the weights take to upload.
    let template = builder.template.take();
    let read_text = || Text::read(&checkpoint, template.as_deref()).inspect_err(|_| stop.raise());
    let (text, installed) =
        platform::beside(read_text, builder.install(&checkpoint, &blueprint, stop)).await?;
    let (text, (site, engine, runner)) = (text?, installed?);

    #[cfg(target_family = "wasm")]
    let engine = builder.pause.take().into_iter().fold(engine, EngineBuilder::between_steps);
    let (engine, engine_loop) = engine.tokenizer(text.tokenizer.clone()).start(runner)?;
    let loaded = Loaded {
        engine,
        text,
        #[cfg(feature = "gpu")]
        gpu: site.gpu().cloned(),
        device: site.device,
        info: crate::decisions::info(&checkpoint, &blueprint, builder.options.quantize),
        defaults: checkpoint.sampling_defaults(),
        vocabulary: blueprint.vocabulary(),
        hidden_size: blueprint.hidden_size(),
        trained_context: blueprint.context_length(),
    };
    Ok((loaded, engine_loop))
}

impl Builder {
    /// Downloads a model, unless its header already shows that it could not run here.
    #[cfg(feature = "hub")]
    async fn download(&mut self, model: &weftline_hub::RemoteModel, stop: &Flag) -> Result<Checkpoint> {
        match remote::read_headers(model) {
            // A server that cannot give ranges may still give the whole; if not, the download says why.
            Err(Error::Hub(_)) => {}
            headers => {
                let headers = headers?;
                let blueprint = self.blueprint(&headers)?;
                Text::read(&headers, self.template.as_deref())?;
                self.device.given = Some(self.device.place(&blueprint, &self.options).await?.0);
            }
        }
        let path = model.download(|weftline_hub::Progress { done, total, waiting, .. }| {
            self.report(LoadProgress::Download { done, total, waiting }, stop)
        })?;
        Ok(Checkpoint::open(path)?)
    }

    /// Finds a device for the model, and puts the weights on it.
    async fn install(
        &mut self,
        checkpoint: &Checkpoint,
        blueprint: &Blueprint,
        stop: &Flag,
    ) -> Result<(Site, EngineBuilder, Box<dyn Runner>)> {
        loop {
            let (site, _) = self.device.place(blueprint, &self.options).await?;
            let engine = self.options.engine(blueprint, site.backend().device());
            let upload = async {
                let program = blueprint.program().clone();
                let mut runner =
                    site.backend().compile(program, engine.capacity(), self.options.precision)?;
                let report = |done, total| self.report(LoadProgress::Upload { done, total }, stop);
                match blueprint.upload(checkpoint, &mut *runner, report).await {
                    Ok(()) => Ok(runner),
                    Err(ModelError::Backend(error)) => Err(Error::from(error)),
                    Err(error) => Err(error.into()),
                }
            };
            match upload.await {
                Ok(runner) => return Ok((site, engine, runner)),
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
