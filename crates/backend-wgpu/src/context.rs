//! The state that all runners on one device share.

use crate::GpuOptions;
use crate::capabilities::Capabilities;
use crate::device::Device;
use crate::record::Pipelines;
use crate::timing::Timings;

/// The device, with its compiled pipelines and the options that it was opened with.
pub struct Context {
    pub device: Device,
    pub capabilities: Capabilities,
    pub options: GpuOptions,
    pub pipelines: Pipelines,
    pub timings: Timings,
}
