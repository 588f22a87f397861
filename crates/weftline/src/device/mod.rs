//! Choosing where a model runs.

mod choice;
#[cfg(all(test, feature = "cpu"))]
mod tests;

use weftline_engine::Blueprint;

pub use self::choice::{BackendKind, Device, GpuFeatures};
use crate::options::ModelOptions;
use crate::{Backend, Error, Result};

/// A GPU with room for a shorter context than this is of less use than the CPU.
const USEFUL_CONTEXT: u32 = 2048;

#[derive(Default)]
pub(crate) struct DeviceOptions {
    pub kind: BackendKind,
    pub adapter: Option<String>,
    pub threads: Option<usize>,
    pub features: GpuFeatures,
    pub times_kernels: bool,
    /// The application's own device or backend.
    pub given: Option<Site>,
}

/// An open device.
pub(crate) struct Site {
    pub device: Device,
    kind: Kind,
}

enum Kind {
    #[cfg(feature = "gpu")]
    Gpu(weftline_backend_wgpu::Gpu),
    #[cfg(feature = "cpu")]
    Cpu(weftline_backend_cpu::Cpu),
    Other(Box<dyn Backend>),
}

impl DeviceOptions {
    /// Opens the first choice, whatever the model.
    pub async fn open(&mut self) -> Result<Site> {
        if let Some(site) = self.given.take() {
            return Ok(site);
        }
        match self.kind {
            BackendKind::Auto if self.adapter.is_none() => match self.gpu(false).await {
                Ok(site) => Ok(site.because("it is the best GPU here".into())),
                Err(error) if !cfg!(feature = "cpu") => Err(error),
                Err(error) => Ok(self.cpu()?.because(cause_of(&error))),
            },
            BackendKind::Auto | BackendKind::Gpu => self.gpu(true).await,
            BackendKind::Cpu => self.cpu(),
            BackendKind::Reference => reference(),
        }
    }

    /// Opens a device that the model fits, and gives the context that it has room for.
    pub async fn place(&mut self, blueprint: &Blueprint, options: &ModelOptions) -> Result<(Site, u32)> {
        let mut site = self.open().await?;
        loop {
            match site.fit(blueprint, options) {
                Ok(context) => return Ok((site, context)),
                Err(error) => site = self.fall_back(site, error)?,
            }
        }
    }

    /// Leaves a GPU that was not asked for and that failed with `error`. Anywhere else the error stands.
    pub fn fall_back(&self, site: Site, error: Error) -> Result<Site> {
        let is_the_devices =
            matches!(error, Error::Device(_) | Error::DeviceLost(_) | Error::DoesNotFit { .. });
        if !(is_the_devices && site.may_fall_back()) {
            return Err(error);
        }
        Ok(self.cpu()?.because(format!("the GPU cannot take this model: {}", cause_of(&error))))
    }

    #[cfg(feature = "gpu")]
    async fn gpu(&self, allow_software: bool) -> Result<Site> {
        use weftline_backend_wgpu::{Features, Gpu, GpuOptions};
        let features = match self.features {
            GpuFeatures::Native => Features::Native,
            GpuFeatures::Browser => Features::Browser,
            GpuFeatures::Minimal => Features::Minimal,
        };
        let mut options = GpuOptions::default().allow_software(allow_software).features(features);
        if let Some(adapter) = &self.adapter {
            options = options.device(adapter.as_str());
        }
        if let Some(folder) = kernel_cache() {
            options = options.kernel_cache(folder);
        }
        Ok(Site::on_gpu(Gpu::open(options.timings(self.times_kernels)).await?))
    }

    #[cfg(not(feature = "gpu"))]
    async fn gpu(&self, _allow_software: bool) -> Result<Site> {
        Err(Error::MissingFeature("gpu"))
    }

    #[cfg(feature = "cpu")]
    fn cpu(&self) -> Result<Site> {
        use weftline_backend_cpu::{Cpu, CpuOptions};
        let options = self.threads.into_iter().fold(CpuOptions::default(), CpuOptions::threads);
        Ok(Site::new(Some(BackendKind::Cpu), Kind::Cpu(Cpu::new(options)?)))
    }

    #[cfg(not(feature = "cpu"))]
    fn cpu(&self) -> Result<Site> {
        Err(Error::MissingFeature("cpu"))
    }
}

#[cfg(feature = "cpu")]
fn reference() -> Result<Site> {
    let backend = Box::new(weftline_backend_cpu::Reference::new());
    Ok(Site::new(Some(BackendKind::Reference), Kind::Other(backend)))
}

#[cfg(not(feature = "cpu"))]
fn reference() -> Result<Site> {
    Err(Error::MissingFeature("cpu"))
}

/// An error reads "cause; remedy", and falling back has taken the remedy's place.
fn cause_of(error: &Error) -> String {
    let message = error.to_string();
    message.rsplit_once("; ").map_or(&*message, |(cause, _)| cause).to_owned()
}

impl Kind {
    fn backend(&self) -> &dyn Backend {
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu,
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => cpu,
            Self::Other(backend) => &**backend,
        }
    }
}

impl Site {
    fn new(backend: Option<BackendKind>, kind: Kind) -> Self {
        Self { device: Device { name: kind.backend().device().name.clone(), backend, reason: None }, kind }
    }

    #[cfg(feature = "gpu")]
    pub fn on_gpu(gpu: weftline_backend_wgpu::Gpu) -> Self {
        Self::new(Some(BackendKind::Gpu), Kind::Gpu(gpu))
    }

    pub fn custom(backend: Box<dyn Backend>) -> Self {
        Self::new(None, Kind::Other(backend))
    }

    fn because(mut self, reason: String) -> Self {
        self.device.reason = Some(reason);
        self
    }

    fn may_fall_back(&self) -> bool {
        cfg!(feature = "cpu") && self.device.backend == Some(BackendKind::Gpu) && self.device.reason.is_some()
    }

    pub fn backend(&self) -> &dyn Backend {
        self.kind.backend()
    }

    #[cfg(feature = "gpu")]
    pub fn gpu(&self) -> Option<&weftline_backend_wgpu::Gpu> {
        if let Kind::Gpu(gpu) = &self.kind { Some(gpu) } else { None }
    }

    /// The context that the device has room for beside the weights.
    fn fit(&self, blueprint: &Blueprint, options: &ModelOptions) -> Result<u32> {
        let device = self.backend().device();
        let engine = options.engine(blueprint, device);
        let least = if self.may_fall_back() { USEFUL_CONTEXT.min(blueprint.context_length()) } else { 1 };
        let context = options.context.unwrap_or(least);
        let fitted = match engine.fitted_context() {
            Err(weftline_engine::Error::ContextTooLarge { .. }) => 0,
            fitted => fitted?,
        };
        if fitted >= context {
            return Ok(fitted);
        }
        let estimate = engine.context(context).estimate();
        let free = device.memory.unwrap_or(0);
        Err(Error::DoesNotFit {
            device: device.name.clone(),
            context: estimate.context,
            needed: estimate.total(),
            free,
        })
    }

    pub async fn measure_bandwidth(&self) -> Result<f64> {
        match &self.kind {
            #[cfg(feature = "gpu")]
            Kind::Gpu(gpu) => Ok(gpu.measure_bandwidth().await?),
            #[cfg(feature = "cpu")]
            Kind::Cpu(cpu) => Ok(cpu.measure_bandwidth()?),
            Kind::Other(_) => {
                let message =
                    format!("{} cannot measure its bandwidth; use the GPU or the CPU", self.device.name);
                Err(Error::Device(weftline_kernels::Error::Unsupported(message)))
            }
        }
    }
}

/// Where compiled kernels are kept between runs: `WEFTLINE_KERNEL_CACHE`, else in the user's cache folder.
#[cfg(feature = "gpu")]
fn kernel_cache() -> Option<std::path::PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(std::path::PathBuf::from);
    let user = variable("XDG_CACHE_HOME")
        .or_else(|| variable("LOCALAPPDATA"))
        .or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("WEFTLINE_KERNEL_CACHE").or_else(|| Some(user?.join("weftline")))
}
