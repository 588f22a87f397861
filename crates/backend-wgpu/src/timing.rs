//! Kernel profiling: adds up the device's timestamps for each kernel.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::device::lock;
use crate::lower::Dispatch;

/// The time that one kernel took on the device, with the least work that the kernel had to do.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The kernel's rule and shape.
    pub kernel: String,
    /// How often the kernel ran. The other figures are totals over these calls.
    pub calls: u64,
    /// The time by the device's own clock.
    pub seconds: f64,
    /// The bytes of weights that the kernel read.
    pub bytes: u64,
    /// The multiplications and additions in the kernel's matmuls.
    pub flops: u64,
}

#[derive(Default)]
pub(crate) struct Timings(Mutex<HashMap<String, Timing>>);

impl Timings {
    /// Adds one or more runs of `dispatches`. `ticks` has the start and the end of each dispatch, in units of
    /// `period` nanoseconds.
    pub fn add(&self, dispatches: &[Dispatch], ticks: &[u64], period: f32) {
        let mut all = lock(&self.0);
        for (dispatch, [start, end]) in dispatches.iter().cycle().zip(ticks.as_chunks().0) {
            let timing = all.entry(dispatch.label.clone()).or_default();
            timing.calls += 1;
            timing.seconds += end.saturating_sub(*start) as f64 * f64::from(period) * 1e-9;
            timing.bytes += dispatch.bytes;
            timing.flops += dispatch.flops;
        }
    }

    pub fn take(&self) -> Vec<Timing> {
        let mut all: Vec<_> =
            lock(&self.0).drain().map(|(kernel, timing)| Timing { kernel, ..timing }).collect();
        all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        all
    }
}
