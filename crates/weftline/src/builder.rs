//! The options of opening a model.

use std::fmt;

use weftline_kernels::MaybeSend;

use crate::device::{DeviceOptions, Site};
use crate::options::ModelOptions;
use crate::{
    Backend, BackendKind, CacheType, Device, Format, GpuFeatures, ModelSource, Precision, Result, Speculate,
};

/// How far opening a model has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadProgress {
    /// Its files are being fetched. A draft's come after, and are counted from zero.
    #[non_exhaustive]
    Download {
        /// Bytes on disk, those of an earlier try included.
        done: u64,
        /// Bytes in all its files.
        total: u64,
        /// Whether another process is fetching them, and this one waits for it.
        waiting: bool,
    },
    /// Its weights are going to the device.
    #[non_exhaustive]
    Upload {
        /// Bytes on the device.
        done: u64,
        /// Bytes of all the weights.
        total: u64,
    },
}

pub(crate) trait Observer: FnMut(LoadProgress) + MaybeSend {}

impl<F: FnMut(LoadProgress) + MaybeSend> Observer for F {}

/// How to open a model. [`Model::builder`](crate::Model::builder) makes one.
#[derive(Default)]
#[must_use]
pub struct Builder {
    pub(crate) device: DeviceOptions,
    pub(crate) options: ModelOptions,
    pub(crate) draft: Option<ModelSource>,
    pub(crate) template: Option<String>,
    pub(crate) finder: crate::source::Finder,
    pub(crate) observer: Option<Box<dyn Observer>>,
    #[cfg(target_family = "wasm")]
    pub(crate) pause: Option<Box<dyn FnMut() -> weftline_kernels::BoxFuture<'static, ()>>>,
}

impl Builder {
    /// Where the model runs; [`BackendKind::Auto`] by default.
    pub fn backend(mut self, kind: BackendKind) -> Self {
        self.device.kind = kind;
        self
    }

    /// Which GPU, by its index or a part of its name. There is then no falling back to the CPU.
    pub fn adapter(mut self, name_or_index: impl Into<String>) -> Self {
        self.device.adapter = Some(name_or_index.into());
        self
    }

    /// How many threads the CPU backend computes with; by default one for each core.
    pub fn threads(mut self, count: usize) -> Self {
        self.device.threads = Some(count);
        self
    }

    /// How much of a GPU may be used; by default all that it has.
    pub fn gpu_features(mut self, features: GpuFeatures) -> Self {
        self.device.features = features;
        self
    }

    /// Whether to time each GPU kernel, for `Model::take_timings`. That slows the model down.
    pub fn time_kernels(mut self, enabled: bool) -> Self {
        self.device.times_kernels = enabled;
        self
    }

    /// Runs on the application's own wgpu device, in place of any other choice of backend.
    #[cfg(feature = "gpu")]
    pub fn wgpu_device(
        mut self,
        adapter: &crate::wgpu::Adapter,
        device: crate::wgpu::Device,
        queue: crate::wgpu::Queue,
    ) -> Self {
        self.device.given = Some(Site::on_gpu(weftline_backend_wgpu::Gpu::from_wgpu(adapter, device, queue)));
        self
    }

    /// Runs on `backend`, in place of any other choice of backend.
    pub fn custom_backend(mut self, backend: impl Backend + 'static) -> Self {
        self.device.given = Some(Site::custom(Box::new(backend)));
        self
    }

    /// The most tokens in a prompt and its reply together; it is an error if they cannot fit in memory.
    /// By default it is the model's own length, cut to what memory allows.
    pub fn context(mut self, tokens: u32) -> Self {
        self.options.context = Some(tokens);
        self
    }

    /// Lets prompts and replies run past the [`context`](Self::context), in constant memory. The model then
    /// sees the first four tokens and the latest, and the context is at most 8,192 unless it is given.
    pub fn endless(mut self, endless: bool) -> Self {
        self.options.endless = endless;
        self
    }

    /// Speeds replies up by verifying the guesses of a DSpark draft or of a smaller model with the same
    /// tokens. A reply stays the model's own, though rounding may turn a near tie. It replaces any other draft.
    pub fn draft_model(mut self, source: impl Into<ModelSource>) -> Self {
        self.draft = Some(source.into());
        self.options.looks_up = false;
        self
    }

    /// The same with guesses that are looked up in the prompt and the reply, which suits editing and quoting.
    pub fn draft_lookup(mut self) -> Self {
        self.draft = None;
        self.options.looks_up = true;
        self
    }

    /// When to use the draft; by default while that is faster. With [`Speculate::Off`] it is not loaded.
    pub fn speculate(mut self, when: Speculate) -> Self {
        self.options.speculate = when;
        self
    }

    /// How keys and values are stored; F16 by default, or F32 on [`BackendKind::Reference`].
    pub fn cache_type(mut self, cache: CacheType) -> Self {
        self.options.cache = Some(cache);
        self
    }

    /// Encodes float weights as Q8_0 or Q4_0 while loading. By default they run as stored.
    pub fn quantize(mut self, format: Format) -> Self {
        self.options.quantize = Some(format);
        self
    }

    /// Whether matmuls with quantized weights may round their inputs to int8. By default they do in
    /// generation ([`Precision::Fast`]) and do not in decisions and embeddings ([`Precision::Exact`]).
    /// A precision that is given here applies to everything.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.options.precision = precision;
        self.options.is_precision_given = true;
        self
    }

    /// The most requests that run in one batch, from 1 to 1024; 32 by default.
    pub fn parallel(mut self, requests: u32) -> Self {
        self.options.parallel = Some(requests);
        self
    }

    /// How many more requests may wait before new ones are refused; 1024 by default.
    pub fn queue(mut self, requests: usize) -> Self {
        self.options.queue = Some(requests);
        self
    }

    /// The most bytes to spend on keeping earlier prompts and replies for reuse.
    pub fn cache_budget(mut self, bytes: u64) -> Self {
        self.options.cache_budget = Some(bytes);
        self
    }

    /// A Jinja chat template to use in place of the model's own.
    pub fn chat_template(mut self, source: impl Into<String>) -> Self {
        // `read_to_string` keeps a byte order mark, which would open every prompt.
        self.template = Some(source.into().trim_start_matches('\u{FEFF}').to_owned());
        self
    }

    /// Whether to forbid the network. `HF_HUB_OFFLINE` forbids it too.
    #[cfg(feature = "hub")]
    pub fn offline(mut self, offline: bool) -> Self {
        self.finder.offline = offline;
        self
    }

    /// The hub and cache to use, in place of those that the environment names.
    #[cfg(feature = "hub")]
    pub fn hub(mut self, hub: weftline_hub::Hub) -> Self {
        self.finder.hub = Some(hub);
        self
    }

    /// Calls `observer` as the download and the upload advance. It is dropped before opening ends.
    pub fn on_progress(mut self, observer: impl FnMut(LoadProgress) + MaybeSend + 'static) -> Self {
        self.observer = Some(Box::new(observer));
        self
    }

    /// Opens the device alone, and measures how fast it reads its memory, in GB/s.
    pub async fn measure_bandwidth(mut self) -> Result<(Device, f64)> {
        let site = self.device.open().await?;
        let bandwidth = site.measure_bandwidth().await?;
        Ok((site.device, bandwidth))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("Builder");
        builder.field("backend", &self.device.kind).field("options", &self.options).finish_non_exhaustive()
    }
}
