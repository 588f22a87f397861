//! What can be asked for, and what was chosen.

use std::fmt;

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
