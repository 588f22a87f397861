//! Choosing where a model runs.

use std::fmt;

use weftline_engine::Blueprint;

use crate::builder::ModelOptions;
use crate::{Backend, Error, Result};

/// A GPU with room for a shorter context than this is of less use than the CPU.
const USEFUL_CONTEXT: u32 = 2048;

/// A way to run a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendKind {
    /// A hardware GPU that the model fits, else the CPU. [`Device::reason`] says why.
    #[default]
    Auto,
    /// A GPU, even one in software. It never falls back.
    Gpu,
    /// The CPU.
    Cpu,
    /// The plain, slow code that the others are tested against.
    Reference,
}

/// How much of a GPU may be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuFeatures {
    /// All that it has.
    #[default]
    Native,
    /// Only what a browser offers.
    Browser,
    /// WebGPU's default limits, and no optional feature.
    Minimal,
}

/// Where a model runs. It displays as its name and the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// For people to read.
    pub name: String,
    /// Never [`BackendKind::Auto`], and `None` for a custom backend.
    pub backend: Option<BackendKind>,
    /// Why [`BackendKind::Auto`] chose it.
    pub reason: Option<String>,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.reason.as_ref().map_or(Ok(()), |reason| write!(f, ", since {reason}"))
    }
}

#[derive(Default)]
pub(crate) struct DeviceOptions {
    pub kind: BackendKind,
    pub adapter: Option<String>,
    pub threads: Option<usize>,
    pub features: GpuFeatures,
    pub profile: bool,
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
        Ok(Site::on_gpu(Gpu::open(options.timings(self.profile)).await?))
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
        let (needed, free) = (engine.context(context).estimate().total(), device.memory.unwrap_or(0));
        Err(Error::DoesNotFit { device: device.name.clone(), context, needed, free })
    }

    pub async fn measure_bandwidth(&self) -> Result<f64> {
        match &self.kind {
            #[cfg(feature = "gpu")]
            Kind::Gpu(gpu) => Ok(gpu.measure_bandwidth().await?),
            #[cfg(feature = "cpu")]
            Kind::Cpu(cpu) => Ok(cpu.measure_bandwidth()),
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

#[cfg(all(test, feature = "cpu"))]
mod tests {
    use std::sync::Arc;

    use weftline_kernels::{self as kernels, Capacity, Precision, Program, Runner};

    use super::*;
    use crate::Model;

    /// A GPU that can allocate nothing, whatever memory it claims to have.
    struct Full(kernels::Device);

    impl Backend for Full {
        fn device(&self) -> &kernels::Device {
            &self.0
        }

        fn compile(&self, _: Arc<Program>, _: Capacity, _: Precision) -> kernels::Result<Box<dyn Runner>> {
            Err(kernels::Error::OutOfMemory("the weights".into()))
        }
    }

    fn open_on_full_gpu(memory: Option<u64>, automatic: bool) -> Result<Model> {
        let mut device = kernels::Device::new("a small GPU");
        device.memory = memory;
        let site = Site::new(Some(BackendKind::Gpu), Kind::Other(Box::new(Full(device))));
        let mut builder = Model::builder();
        builder.device.given = Some(if automatic { site.because("it is there".into()) } else { site });
        builder
            .open(concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/tests/data/tiny-models/llama/model.gguf"))
    }

    #[test]
    fn only_a_gpu_that_was_not_asked_for_gives_way_to_the_cpu() {
        for (memory, cause) in
            [(Some(1000), "a small GPU has 0 MB free"), (None, "out of memory for the weights")]
        {
            let device = open_on_full_gpu(memory, true).unwrap().device().clone();
            assert_eq!(device.backend, Some(BackendKind::Cpu));
            assert!(device.to_string().ends_with(cause), "{device}");
            assert!(open_on_full_gpu(memory, false).unwrap_err().to_string().contains(cause));
        }
    }
}
