//! The bytes that outlive a step: cache pages, state slots and buffers.

use std::ops::Range;

use bytemuck::Pod;
use weftline_kernels::{BlockCopy, Capacity, KvCacheId, Pool, Program, Result, StateId};

use super::Buffer;

/// The pages or state slots of a pool. A unit holds that page of every cache, or that state slot of every state, so the
/// memory in use is in one piece. Growing adds a slab, and nothing is ever moved.
#[derive(Debug, Default)]
struct Store {
    block_bytes: usize,
    slabs: Vec<Buffer>,
    /// The slab of each unit, and where it starts there.
    places: Vec<(usize, usize)>,
}

impl Store {
    /// Makes room in each unit for another cache or state.
    fn add_member(&mut self, bytes: u64) -> Range<usize> {
        let start = self.block_bytes;
        let end = start.saturating_add(bytes.try_into().unwrap_or(usize::MAX));
        self.block_bytes = end.checked_next_multiple_of(64).unwrap_or(usize::MAX);
        start..end
    }

    #[inline]
    fn get<T: Pod>(&self, unit: usize, part: &Range<usize>) -> &[T] {
        let (slab, start) = self.places[unit];
        bytemuck::cast_slice(&self.slabs[slab].view::<u8>()[start..][part.clone()])
    }

    /// With a power of two between them, the pages of one head would all want the same sets of a cache.
    fn stride(&self) -> u64 {
        const SKEW: u64 = 8 << 10;
        let bytes = self.block_bytes as u64;
        if bytes >= 32 * SKEW && bytes.is_multiple_of(2 * SKEW) { bytes + SKEW } else { bytes }
    }
}

/// The pages of one cache, or the state slots of one state. Each executor chooses the layout inside them.
pub struct Units<'a> {
    store: &'a mut Store,
    part: Range<usize>,
}

impl Units<'_> {
    pub fn get_mut<T: Pod>(&mut self, unit: usize) -> &mut [T] {
        let (slab, start) = self.store.places[unit];
        bytemuck::cast_slice_mut(&mut self.store.slabs[slab].view_mut::<u8>()[start..][self.part.clone()])
    }
}

#[derive(Debug)]
pub struct Memory {
    /// The state slots, then each group's pages.
    stores: Vec<Store>,
    /// The store of each cache, and its part of a unit.
    caches: Vec<(usize, Range<usize>)>,
    states: Vec<Range<usize>>,
    /// Indexed by `BufferId`. Each has only the rows that a step can store to.
    pub buffers: Vec<Buffer>,
}

fn store_of(pool: Pool) -> usize {
    match pool {
        Pool::StateSlots => 0,
        Pool::Pages(group) => 1 + group.index(),
    }
}

impl Memory {
    pub fn new(program: &Program, capacity: Capacity) -> Result<Self> {
        let mut stores: Vec<_> = (0..=program.kv_cache_groups().len()).map(|_| Store::default()).collect();
        let states = program.states().map(|(_, &size)| stores[0].add_member(4 * u64::from(size))).collect();
        let caches = program.kv_caches().map(|(_, cache)| {
            let store = store_of(Pool::Pages(cache.group));
            (store, stores[store].add_member(cache.page_bytes()))
        });
        let bytes = program
            .buffers()
            .map(|(_, buffer)| 4 * u64::from(buffer.width) * u64::from(buffer.rows.min(capacity.tokens)));
        let buffers = bytes.map(|bytes| Buffer::new(bytes, "a buffer")).collect::<Result<_>>()?;
        Ok(Self { caches: caches.collect(), states, buffers, stores })
    }

    pub fn cache(&mut self, id: KvCacheId) -> Units<'_> {
        let (store, part) = self.caches[id.index()].clone();
        Units { store: &mut self.stores[store], part }
    }

    pub fn state(&mut self, id: StateId) -> Units<'_> {
        Units { store: &mut self.stores[0], part: self.states[id.index()].clone() }
    }

    /// One page of a cache, for an op that reads several caches.
    #[inline]
    pub fn page<T: Pod>(&self, id: KvCacheId, page: usize) -> &[T] {
        let (store, part) = &self.caches[id.index()];
        self.stores[*store].get(page, part)
    }

    /// One state slot of a state, likewise.
    pub fn state_slot<T: Pod>(&self, id: StateId, state_slot: usize) -> &[T] {
        self.stores[0].get(state_slot, &self.states[id.index()])
    }

    /// Adds `count` units to `pool`.
    pub fn grow(&mut self, pool: Pool, count: u32, what: &str) -> Result<()> {
        let store = &mut self.stores[store_of(pool)];
        let slab = store.slabs.len();
        let stride = store.stride();
        store.slabs.push(Buffer::in_huge_pages(stride.saturating_mul(count.into()), what)?);
        store.places.extend((0..count as usize).map(|index| (slab, index * stride as usize)));
        Ok(())
    }

    /// Frees every block of `pool`.
    pub fn release(&mut self, pool: Pool) {
        let store = &mut self.stores[store_of(pool)];
        store.slabs.clear();
        store.places.clear();
    }

    pub fn copy(&mut self, copy: BlockCopy) {
        let Store { block_bytes, slabs, places } = &mut self.stores[store_of(copy.pool)];
        let (from_slab, from) = places[copy.from as usize];
        let (to_slab, to) = places[copy.to as usize];
        let from = from..from + *block_bytes;
        match slabs.get_disjoint_mut([from_slab, to_slab]) {
            Ok([source, target]) => {
                target.view_mut::<u8>()[to..][..from.len()].copy_from_slice(&source.view()[from])
            }
            Err(_) => slabs[from_slab].view_mut::<u8>().copy_within(from, to),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.stores.iter().flat_map(|store| &store.slabs).chain(&self.buffers).map(Buffer::bytes).sum()
    }
}
