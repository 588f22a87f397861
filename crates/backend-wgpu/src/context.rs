use crate::GpuOptions;
use crate::capabilities::Capabilities;
use crate::device::Device;
use crate::record::Pipelines;
use crate::timing::Timings;

/// What every runner on one device shares.
pub struct Context {
    pub device: Device,
    pub capabilities: Capabilities,
    pub options: GpuOptions,
    pub pipelines: Pipelines,
    pub timings: Timings,
}
