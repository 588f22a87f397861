//! The devices that a user can ask for, and the description of the one that was chosen.

use std::fmt;

/// Which backend runs a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum BackendKind {
    /// A hardware GPU that the model fits, else the CPU. [`Device::reason`] explains the choice.
    #[default]
    #[cfg_attr(feature = "clap", value(help = "A hardware GPU that the model fits, else the CPU"))]
    Auto,
    /// A GPU, even one in software; never falls back.
    Gpu,
    /// The CPU.
    Cpu,
    /// Plain, slow code that the other backends are tested against.
    #[cfg_attr(feature = "clap", value(help = "Plain, slow code that the others are tested against"))]
    Reference,
}

/// Which of a GPU's features and limits may be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum GpuFeatures {
    /// All that the GPU has.
    #[default]
    #[cfg_attr(feature = "clap", value(help = "All that it has"))]
    Native,
    /// Only what a browser offers.
    Browser,
    /// WebGPU's default limits, and no optional feature.
    Minimal,
}

#[cfg(feature = "gpu")]
impl From<GpuFeatures> for weftline_backend_wgpu::Features {
    fn from(features: GpuFeatures) -> Self {
        match features {
            GpuFeatures::Native => Self::Native,
            GpuFeatures::Browser => Self::Browser,
            GpuFeatures::Minimal => Self::Minimal,
        }
    }
}

/// The device that a model runs on. `Display` writes the device's name and why it was chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The device's name, for people to read.
    pub name: String,
    /// The backend in use. This is never [`BackendKind::Auto`], and is `None` for a custom backend.
    pub backend: Option<BackendKind>,
    /// Why [`BackendKind::Auto`] chose this device. A device that the user asked for has no reason.
    pub reason: Option<String>,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Some(reason) => write!(f, "{}, since {reason}", self.name),
            None => f.write_str(&self.name),
        }
    }
}
