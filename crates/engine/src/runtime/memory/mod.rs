//! Which pages and slots belong to whom. It holds only indices, and never sees a device.
//!
//! A runner takes steps in order, so all of this runs ahead of the device: a page may be shared as soon
//! as the step that fills it is submitted, and given away as soon as the last step that reads it is.

mod allocator;
mod layout;
mod pools;
mod prefix;

use std::collections::BTreeMap;
use std::ops::Range;

use weftline_kernels::{Pool, Transfer};

use self::allocator::{Allocator, Holder};
pub(super) use self::layout::Layout;
use self::pools::Pools;
pub(super) use self::pools::State;
use self::prefix::PrefixCache;
pub(super) use self::prefix::{Start, common_prefix};
use super::inbox::JobId;
use crate::Stats;

/// The sizes that pools begin with. They double from there.
const FIRST_PAGES: u32 = 64;
const FIRST_SLOTS: u32 = 2;

/// The most bytes that the prefix cache holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Budget {
    Fixed(u64),
    /// Or twice the largest sequence so far, if that is more.
    AtLeast(u64),
}

/// A pool that should grow before the next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Growth {
    pub pool: Pool,
    pub size: u32,
    index: usize,
}

/// Whether some writes fit.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Enough,
    Grow(Growth),
    /// Not even with the pools at their largest and the cache empty.
    Short,
}

#[derive(Debug)]
pub(crate) struct Memory {
    pools: Pools,
    cache: PrefixCache,
    /// The length and state of each snapshot.
    pins: BTreeMap<JobId, (u32, State)>,
    /// The size that each pool may reach, as planned and as the device has allowed lately.
    planned: Vec<u32>,
    ceilings: Vec<u32>,
    budget: Budget,
    /// The bytes of the largest sequence that was cached.
    largest: u64,
}

impl Memory {
    pub fn new(layout: &Layout, ceilings: &[u32], budget: Budget) -> Self {
        let (pools, cache) = (Pools::new(layout.shapes.clone()), PrefixCache::new());
        let (planned, ceilings) = (ceilings.to_vec(), ceilings.to_vec());
        Self { pools, cache, pins: BTreeMap::new(), planned, ceilings, budget, largest: 0 }
    }

    /// Whether a sequence can resume only where a checkpoint was kept.
    pub fn needs_checkpoints(&self) -> bool {
        !self.pools.shapes.iter().all(|shape| shape.is_global())
    }

    pub fn has_global_pages(&self) -> bool {
        self.pools.shapes.iter().any(|shape| shape.is_global())
    }

    pub fn is_recurrent(&self) -> bool {
        self.pools.shapes.iter().any(|shape| shape.pool == Pool::Slots)
    }

    /// The furthest start within `tokens`, from the snapshot that they agree with or, if `cached`, the cache.
    pub fn start(&mut self, tokens: &[u32], snapshot: Option<JobId>, cached: bool) -> Start {
        let mut start = self.cache.find(&mut self.pools, if cached { tokens } else { &[] });
        let Some((whole, pinned)) = snapshot.and_then(|id| self.pins.get(&id)) else { return start };
        let length = (tokens.len() as u32).min(*whole);
        if length >= start.length && (length == *whole || !self.needs_checkpoints()) {
            let state = if length == *whole { pinned.duplicate() } else { pinned.cut(length) };
            self.pools.retain(state.units(), Holder::Sequence);
            self.pools.release(start.state.units(), Holder::Sequence);
            (start.state, start.length) = (state, length);
        }
        start
    }

    /// A state that holds nothing.
    pub fn empty_state(&self) -> State {
        self.pools.empty_state()
    }

    /// Evicts from the cache until each state can write its range of positions, unless a pool can grow.
    pub fn make_room(&mut self, writes: &[(&State, Range<u32>)]) -> Room {
        for index in 0..self.ceilings.len() {
            let shape = self.pools.shapes[index];
            loop {
                // Evicting can also lower the demand, by leaving a sequence a shared unit's only holder.
                let demands =
                    writes.iter().map(|(state, at)| self.pools.demand(state, index, at.start, at.end));
                let pool = &self.pools.allocators[index];
                let lack = demands.sum::<u32>().saturating_sub(pool.free());
                if lack == 0 {
                    break;
                }
                if pool.size() < self.ceilings[index] {
                    let first = if shape.pool == Pool::Slots { FIRST_SLOTS } else { FIRST_PAGES };
                    let size = pool.size().saturating_add(lack.max(pool.size())).max(first);
                    return Room::Grow(Growth {
                        pool: shape.pool,
                        size: size.min(self.ceilings[index]),
                        index,
                    });
                }
                let evict =
                    if shape.is_global() { PrefixCache::evict_leaf } else { PrefixCache::evict_checkpoint };
                if !evict(&mut self.cache, &mut self.pools) {
                    return Room::Short;
                }
            }
        }
        Room::Enough
    }

    pub fn grown(&mut self, growth: Growth) {
        self.pools.allocators[growth.index].grow(growth.size);
    }

    /// The device had no memory for `growth`, so the next try asks for half as much more.
    pub fn refused(&mut self, growth: Growth) {
        self.ceilings[growth.index] = self.pools.allocators[growth.index].size().midpoint(growth.size);
    }

    /// Forgets refusals, since other programs may have freed memory.
    pub fn restore_ceilings(&mut self) {
        self.ceilings.clone_from(&self.planned);
    }

    /// Takes what [`make_room`](Self::make_room) found room for, and gives the page tables and slot.
    pub fn write(
        &mut self,
        state: &mut State,
        at: Range<u32>,
        copies: &mut Vec<Transfer>,
    ) -> (Vec<Vec<u32>>, u32) {
        self.pools.extend(state, at.start, at.end, copies);
        self.pools.indices(state)
    }

    /// Gives up the pages that no row at `position` or later can see.
    pub fn slide(&mut self, state: &mut State, position: u32) {
        self.pools.slide(state, position);
    }

    /// Lets later sequences reuse `tokens`. With `checkpoint`, the slot must have consumed exactly those.
    pub fn share(&mut self, tokens: &[u32], state: &State, checkpoint: bool) {
        let checkpoint = checkpoint && self.needs_checkpoints();
        self.cache.insert(&mut self.pools, tokens, state, checkpoint);
        let sizes = state.units().map(|(pool, _)| self.pools.shapes[pool].unit_bytes);
        self.largest = self.largest.max(sizes.sum::<u64>() + prefix::host_bytes(tokens.len()));
        let budget = match self.budget {
            Budget::Fixed(bytes) => bytes,
            Budget::AtLeast(bytes) => bytes.max(2 * self.largest),
        };
        while self.cache.bytes(&self.pools) > budget && self.cache.evict(&mut self.pools) {}
    }

    pub fn release(&mut self, state: State) {
        self.pools.release(state.units(), Holder::Sequence);
    }

    pub fn pin(&mut self, id: JobId, length: u32, state: State) {
        self.pins.insert(id, (length, state));
    }

    pub fn unpin(&mut self, id: JobId) {
        self.pins.remove(&id).into_iter().for_each(|(_, state)| self.release(state));
    }

    /// Frees the oldest snapshot, if there is one. Requests that continue from it evaluate it again.
    pub fn unpin_oldest(&mut self) -> bool {
        self.pins.pop_first().map(|(_, (_, state))| self.release(state)).is_some()
    }

    pub fn clear_cache(&mut self) {
        while self.cache.evict_leaf(&mut self.pools) {}
    }

    /// `stats` with the fields about memory filled in.
    pub fn describe(&self, stats: Stats) -> Stats {
        let limits = self.pools.shapes.iter().zip(&self.ceilings);
        let used_bytes = self.pools.bytes(|pool| pool.held_by(Holder::Sequence));
        Stats {
            snapshots: self.pins.len(),
            pool_bytes: self.pools.bytes(Allocator::size),
            pool_limit_bytes: limits
                .fold(0, |sum, (s, &size)| s.unit_bytes.saturating_mul(size.into()).saturating_add(sum)),
            used_bytes,
            cached_bytes: self.pools.bytes(|pool| pool.size() - pool.free()) - used_bytes,
            ..stats
        }
    }
}

#[cfg(test)]
mod tests;
