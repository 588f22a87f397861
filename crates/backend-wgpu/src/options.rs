use std::path::PathBuf;

/// Which of a device's abilities to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Features {
    /// All that help.
    #[default]
    Native,
    /// Only what a browser offers: no replay or cooperative matrices.
    Browser,
    /// Only WebGPU's default limits, and no optional feature.
    Minimal,
}

/// How to open a [`Gpu`](crate::Gpu).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GpuOptions {
    pub(crate) device: Option<String>,
    pub(crate) allow_software: bool,
    pub(crate) features: Features,
    pub(crate) guard_bytes: bool,
    pub(crate) binding_limit: Option<u64>,
    pub(crate) flush_subnormals: bool,
    pub(crate) timings: bool,
    pub(crate) kernel_cache: Option<PathBuf>,
}

impl GpuOptions {
    /// Takes the adapter with this index in [`adapters`](crate::adapters), or with this text in its name,
    /// rather than the fastest kind.
    pub fn device(self, name_or_index: impl Into<String>) -> Self {
        Self { device: Some(name_or_index.into()), ..self }
    }

    /// Accepts an adapter that only emulates a GPU.
    pub fn allow_software(self, allow_software: bool) -> Self {
        Self { allow_software, ..self }
    }

    /// Uses fewer of the device's abilities.
    pub fn features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// Keeps compiled kernels in this folder between runs, on Vulkan. Metal, DX12 and browsers have caches of
    /// their own. A damaged or outdated file is ignored.
    pub fn kernel_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { kernel_cache: Some(folder.into()), ..self }
    }

    /// For finding faults: fills new buffers with NaN, and fails a step that writes past the end of one.
    pub fn guard_bytes(self, guard_bytes: bool) -> Self {
        Self { guard_bytes, ..self }
    }

    /// For tests: shards weights, penalties and read-backs as if no binding could be larger than this.
    #[doc(hidden)]
    pub fn binding_limit(self, bytes: u64) -> Self {
        Self { binding_limit: Some(bytes), ..self }
    }

    /// For tests: makes the kernels behave as on a GPU that flushes f16 subnormals to zero.
    #[doc(hidden)]
    pub fn flush_subnormals(self, flush_subnormals: bool) -> Self {
        Self { flush_subnormals, ..self }
    }

    /// Times every dispatch, for [`Gpu::take_timings`](crate::Gpu::take_timings). Steps become slower.
    pub fn timings(self, timings: bool) -> Self {
        Self { timings, ..self }
    }
}
