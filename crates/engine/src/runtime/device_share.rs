//! An engine's part of a device's memory, which changes as other models are loaded and dropped.

use weftline_kernels::Runner;

use super::budget::Lease;
use super::inbox::JobId;
use super::kv_cache::MemoryPlan;

pub(super) struct DeviceShare {
    pub lease: Lease,
    /// The job for which this engine has claimed the other engines' memory.
    pub claimant: Option<JobId>,
    plan: MemoryPlan,
    /// The most tokens in a sequence.
    max_length: u32,
    /// The bytes for which the pools were last sized.
    bytes: Option<u64>,
}

impl DeviceShare {
    pub fn new(lease: Lease, plan: MemoryPlan, max_length: u32) -> Self {
        Self { bytes: lease.share(), lease, claimant: None, plan, max_length }
    }

    /// Reads the share again, and returns whether it has changed.
    pub fn refresh(&mut self) -> bool {
        let bytes = self.lease.share();
        std::mem::replace(&mut self.bytes, bytes) != bytes
    }

    /// The size that each of `runner`'s pools may reach within the share.
    pub fn max_pool_sizes(&self, runner: &dyn Runner) -> Vec<u32> {
        self.plan.max_pool_sizes(self.max_length, self.bytes, |pool| runner.limit(pool))
    }
}
