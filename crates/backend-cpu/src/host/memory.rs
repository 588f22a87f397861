//! The memory that outlives a step: the pages of the paged KV cache, the state slots, and the buffers.

use std::ops::Range;

use bytemuck::Pod;
use weftline_kernels::{BlockCopy, Capacity, KvCacheId, Pool, Program, Result, StateId};

use super::Buffer;

/// The blocks of one pool. A block is one page of every KV cache of a group, or one state slot with every recurrent
/// state, so the memory in use is contiguous. A pool grows by adding a slab, and a block never moves.
#[derive(Debug, Default)]
struct BlockStore {
    block_bytes: usize,
    slabs: Vec<Buffer>,
    addresses: Vec<BlockAddress>,
}

#[derive(Clone, Copy, Debug)]
struct BlockAddress {
    slab: usize,
    /// The byte offset of the block in its slab.
    start: usize,
}

/// Where one KV cache is within the blocks of its group's pool.
#[derive(Clone, Debug)]
struct CachePart {
    store: usize,
    part: Range<usize>,
}

impl BlockStore {
    /// Makes room in each block for another KV cache or recurrent state, and returns its byte range within a block.
    fn add_member(&mut self, bytes: u64) -> Range<usize> {
        let start = self.block_bytes;
        let end = start.saturating_add(bytes.try_into().unwrap_or(usize::MAX));
        self.block_bytes = end.checked_next_multiple_of(64).unwrap_or(usize::MAX);
        start..end
    }

    #[inline]
    fn get<T: Pod>(&self, block: usize, part: &Range<usize>) -> &[T] {
        let BlockAddress { slab, start } = self.addresses[block];
        bytemuck::cast_slice(&self.slabs[slab].view::<u8>()[start..][part.clone()])
    }

    /// The distance between blocks in a slab. Large blocks get some padding, because with a power of two between
    /// them, the pages of one head would all compete for the same sets of the processor's caches.
    fn stride(&self) -> u64 {
        const SKEW: u64 = 8 << 10;
        let bytes = self.block_bytes as u64;
        if bytes >= 32 * SKEW && bytes.is_multiple_of(2 * SKEW) { bytes + SKEW } else { bytes }
    }
}

/// The pages of one KV cache, or the state slots of one recurrent state. Each executor chooses the layout inside a
/// block.
pub struct PoolBlocks<'a> {
    store: &'a mut BlockStore,
    part: Range<usize>,
}

impl PoolBlocks<'_> {
    pub fn get_mut<T: Pod>(&mut self, block: usize) -> &mut [T] {
        let BlockAddress { slab, start } = self.store.addresses[block];
        bytemuck::cast_slice_mut(&mut self.store.slabs[slab].view_mut::<u8>()[start..][self.part.clone()])
    }
}

#[derive(Debug)]
pub struct Memory {
    /// The pool of state slots, and then the pool of each KV cache group.
    stores: Vec<BlockStore>,
    /// Indexed by `KvCacheId`.
    caches: Vec<CachePart>,
    /// The byte range of each recurrent state within a state slot.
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
        let mut stores: Vec<_> =
            (0..=program.kv_cache_groups().len()).map(|_| BlockStore::default()).collect();
        let states = program.states().map(|(_, &size)| stores[0].add_member(4 * u64::from(size))).collect();
        let caches = program.kv_caches().map(|(_, cache)| {
            let store = store_of(Pool::Pages(cache.group));
            CachePart { store, part: stores[store].add_member(cache.page_bytes()) }
        });
        let mut buffers = Vec::new();
        for (_, buffer) in program.buffers() {
            let rows = buffer.rows.min(capacity.tokens);
            buffers.push(Buffer::new(4 * u64::from(buffer.width) * u64::from(rows), "a buffer")?);
        }
        Ok(Self { caches: caches.collect(), states, buffers, stores })
    }

    pub fn cache(&mut self, id: KvCacheId) -> PoolBlocks<'_> {
        let CachePart { store, part } = self.caches[id.index()].clone();
        PoolBlocks { store: &mut self.stores[store], part }
    }

    pub fn state(&mut self, id: StateId) -> PoolBlocks<'_> {
        PoolBlocks { store: &mut self.stores[0], part: self.states[id.index()].clone() }
    }

    /// Reads one page of a KV cache. Unlike [`Memory::cache`], this lets an op read several caches at once.
    #[inline]
    pub fn page<T: Pod>(&self, id: KvCacheId, page: usize) -> &[T] {
        let CachePart { store, part } = &self.caches[id.index()];
        self.stores[*store].get(page, part)
    }

    /// Reads one recurrent state in one state slot.
    pub fn state_slot<T: Pod>(&self, id: StateId, state_slot: usize) -> &[T] {
        self.stores[0].get(state_slot, &self.states[id.index()])
    }

    /// Adds `count` blocks to `pool`. `what` names the pool in an error.
    pub fn grow(&mut self, pool: Pool, count: u32, what: &str) -> Result<()> {
        let store = &mut self.stores[store_of(pool)];
        let slab = store.slabs.len();
        let stride = store.stride();
        store.slabs.push(Buffer::in_huge_pages(stride.saturating_mul(count.into()), what)?);
        store
            .addresses
            .extend((0..count as usize).map(|index| BlockAddress { slab, start: index * stride as usize }));
        Ok(())
    }

    /// Frees every block of `pool`.
    pub fn release(&mut self, pool: Pool) {
        let store = &mut self.stores[store_of(pool)];
        store.slabs.clear();
        store.addresses.clear();
    }

    /// The source and the target of `copy`, which are different blocks.
    pub fn blocks_of(&mut self, copy: BlockCopy) -> (&[u8], &mut [u8]) {
        let BlockStore { block_bytes, slabs, addresses } = &mut self.stores[store_of(copy.pool)];
        let from = addresses[copy.from as usize];
        let to = addresses[copy.to as usize];
        let [from_bytes, to_bytes] = [from.start, to.start].map(|start| start..start + *block_bytes);
        if from.slab == to.slab {
            let blocks = slabs[from.slab].view_mut().get_disjoint_mut([from_bytes, to_bytes]);
            let [source, target] = blocks.expect("different blocks do not overlap");
            return (source, target);
        }
        let [source, target] = slabs.get_disjoint_mut([from.slab, to.slab]).expect("both slabs exist");
        (&source.view()[from_bytes], &mut target.view_mut()[to_bytes])
    }

    pub fn bytes(&self) -> u64 {
        self.stores.iter().flat_map(|store| &store.slabs).chain(&self.buffers).map(Buffer::bytes).sum()
    }
}
