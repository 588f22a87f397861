//! The options for opening a GPU.

use std::path::PathBuf;

/// Which of a device's optional features to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Features {
    /// Every feature that helps.
    #[default]
    Native,
    /// Only the features that a browser offers: no Vulkan replay and no cooperative matrices.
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
    #[cfg_attr(not(replay), expect(dead_code, reason = "only Vulkan replay keeps a kernel cache"))]
    pub(crate) kernel_cache: Option<PathBuf>,
}

impl GpuOptions {
    /// Opens the adapter that has this index in [`adapters`](crate::adapters), or this text in its name. The
    /// default is the fastest kind of adapter.
    pub fn device(self, name_or_index: impl Into<String>) -> Self {
        Self { device: Some(name_or_index.into()), ..self }
    }

    /// Accepts an adapter that only emulates a GPU.
    pub fn allow_software(self, allow_software: bool) -> Self {
        Self { allow_software, ..self }
    }

    /// Limits which of the device's optional features are used.
    pub fn features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// Keeps compiled kernels in this folder between runs, on Vulkan. Metal, DX12 and browsers have caches of
    /// their own. A damaged or outdated file is ignored.
    pub fn kernel_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { kernel_cache: Some(folder.into()), ..self }
    }

    /// For debugging kernels: fills new buffers with NaN, and fails a step that writes past the end of a buffer.
    pub fn guard_bytes(self, guard_bytes: bool) -> Self {
        Self { guard_bytes, ..self }
    }

    /// For tests: shards weights, penalties and readbacks as if no binding could be larger than `bytes`.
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
