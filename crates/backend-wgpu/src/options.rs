//! The options for opening a GPU.

use std::path::PathBuf;

use crate::faults::ShaderFaults;

/// Which of a device's optional features to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Features {
    /// Every feature that helps.
    #[default]
    Native,
    /// Only the features that a browser offers without a flag: no Vulkan replay and no cooperative matrices.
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
    pub(crate) shader_faults: ShaderFaults,
    pub(crate) smallest_device: bool,
    pub(crate) submission_cost: Option<u32>,
    pub(crate) timings: bool,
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
    pub fn flush_subnormals(mut self, flush_subnormals: bool) -> Self {
        self.shader_faults.flushes_subnormals = flush_subnormals;
        self
    }

    /// For tests: replaces `text` in every shader, as a driver that miscompiles it would.
    #[doc(hidden)]
    pub fn miscompile(mut self, text: &'static str, replacement: &'static str) -> Self {
        self.shader_faults.replacement = Some((text, replacement));
        self
    }

    /// For tests: poses as the smallest GPU that Vulkan allows, with 128 threads a workgroup and 2 multiprocessors.
    #[doc(hidden)]
    pub fn smallest_device(self, smallest_device: bool) -> Self {
        Self { smallest_device, ..self }
    }

    /// For tests: cuts steps into submissions of about `cost` FLOPs, however fast the device is.
    #[doc(hidden)]
    pub fn submission_cost(self, cost: u32) -> Self {
        Self { submission_cost: Some(cost), ..self }
    }

    /// Times every dispatch, for [`Gpu::take_timings`](crate::Gpu::take_timings). Steps become slower.
    pub fn timings(self, timings: bool) -> Self {
        Self { timings, ..self }
    }
}
