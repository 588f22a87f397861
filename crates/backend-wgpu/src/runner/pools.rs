//! Grows and frees the pools of paged KV cache blocks and of recurrent state slots.

use weftline_kernels::{Error, Pool, Result};

use super::GpuRunner;
use crate::lower::{self, Lowered};
use crate::resource::Resource;

impl GpuRunner {
    /// The buffers of `pool`, each with the bytes that one page or state slot takes in it.
    pub(super) fn pool_buffers(&self, pool: Pool) -> Vec<(Resource, u64)> {
        match pool {
            Pool::StateSlots => {
                self.program.states().map(|(id, &size)| (Resource::State(id), 4 * u64::from(size))).collect()
            }
            Pool::Pages(group) => {
                let caches = self.program.kv_caches().filter(|(_, cache)| cache.group == group);
                caches.map(|(id, cache)| (Resource::KvCache(id), cache.page_bytes())).collect()
            }
        }
    }

    /// The dispatches that make `count` copies within `pool`.
    pub(super) fn lower_copies(&self, pool: Pool, count: u32) -> Lowered {
        lower::lower_copies(&self.context.capabilities, pool, count, &self.pool_buffers(pool))
    }

    /// The most pages or state slots for which each buffer of `pool`, and the block tables of a step, fit one
    /// binding.
    pub(super) fn pool_limit(&self, pool: Pool) -> u32 {
        let mut block_bytes = self.pool_buffers(pool).into_iter().map(|(_, bytes)| bytes).max().unwrap_or(1);
        if let Pool::Pages(_) = pool {
            // Every slot may share a page, which then takes a word for each slot and group in the block tables.
            let words = u64::from(self.capacity.slots) * self.program.kv_cache_groups().len() as u64;
            block_bytes = block_bytes.max(4 * words);
        }
        (self.buffers.limit() / block_bytes) as u32
    }

    /// Grows the buffers of `pool` one at a time, so that only one of them ever exists twice. If a buffer runs out
    /// of memory, the buffers before it go back to their old sizes.
    pub(super) async fn grow(&mut self, pool: Pool, size: u32) -> Result<()> {
        self.context.device.check()?;
        let limit = self.pool_limit(pool);
        if size > limit {
            return Err(Error::OutOfMemory(format!("{size} of {pool:?}, as this GPU can bind {limit}")));
        }
        if self.checker.reserve(pool, size)? == 0 {
            return Ok(());
        }
        // Recordings refer to the old buffers.
        self.recordings.clear("a pool grows");
        let mut old_sizes = Vec::new();
        for (resource, block_bytes) in self.pool_buffers(pool) {
            let old_size = self.buffers.size(resource);
            if let Err(error) = self.buffers.resize(resource, block_bytes * u64::from(size)).await {
                self.shrink(old_sizes).await;
                return Err(error);
            }
            old_sizes.push((resource, old_size));
        }
        self.checker.grown(pool, size);
        Ok(())
    }

    /// Frees the buffers of `pool`.
    pub(super) fn free_pool(&mut self, pool: Pool) {
        if self.checker.size(pool) == 0 {
            return;
        }
        // A replayed step may still be using the buffers, unknown to wgpu. If the wait fails, the device is lost.
        self.context.device.wait(None).ok();
        self.recordings.clear("a pool is released");
        let pool_buffers = self.pool_buffers(pool);
        self.buffers.free_if(|resource| pool_buffers.iter().any(|&(member, _)| member == resource));
        // wgpu returns the memory of destroyed buffers when it next polls the device.
        self.context.device.wait(None).ok();
        self.checker.released(pool);
    }

    /// Gives each buffer its old size again, and frees the buffers that did not exist before.
    async fn shrink(&mut self, old_sizes: Vec<(Resource, Option<u64>)>) {
        for (resource, old_size) in old_sizes {
            match old_size {
                // If even the smaller buffer cannot be allocated, the larger one stays and works just as well.
                Some(bytes) => drop(self.buffers.resize(resource, bytes).await),
                None => self.buffers.free_if(|other| other == resource),
            }
        }
    }
}
