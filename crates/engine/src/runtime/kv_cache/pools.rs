//! The pools of blocks, and the block tables that map one sequence into them.
//!
//! A block is the unit of allocation: either a page of one KV cache group, or a slot of recurrent state.

use std::collections::VecDeque;
use std::iter::repeat_n;
use std::ops::Range;

use weftline_kernels::{BlockCopy, PAGE_TOKENS, Pool};

use super::allocator::{Allocator, Holder};
use super::plan::PoolSpec;

/// Names one page or state slot.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    /// The index of its pool.
    pub pool: usize,
    /// Its index within the pool.
    pub index: u32,
}

/// The pages and recurrent state of one sequence. Its owner holds a reference to each of those blocks.
#[derive(Debug)]
pub(crate) struct SequenceCache {
    /// One for each pool. The table of the recurrent state's pool has at most one block.
    pub(super) tables: Vec<BlockTable>,
    /// Whether this sequence was the last to write to its final pages. Other sequences may share the earlier
    /// positions of such a page, but only this one may append to it.
    may_append: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct BlockTable {
    /// How many pages have left the sliding window and been freed.
    skipped: u32,
    /// The first of the skipped pages, which is not freed if it holds attention sinks.
    sink_page: Option<u32>,
    /// The blocks after the skipped ones.
    pub blocks: VecDeque<u32>,
}

/// A sequence's blocks, in the form that a step takes.
pub(crate) struct StepBlocks {
    /// One for each KV cache group.
    pub block_tables: Vec<Vec<u32>>,
    /// 0 if the model has no recurrent state.
    pub state_slot: u32,
}

impl SequenceCache {
    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.tables.iter().enumerate().flat_map(|(pool, table)| {
            let indices = table.sink_page.iter().chain(&table.blocks);
            indices.map(move |&index| Block { pool, index })
        })
    }

    /// The same blocks. The caller must take references to them.
    pub(super) fn duplicate(&self) -> Self {
        Self { tables: self.tables.clone(), may_append: false }
    }

    /// The pages of the first `length` tokens, for a model with only full attention. The caller must take
    /// references to them.
    pub(super) fn truncated(&self, length: u32) -> Self {
        let mut cache = self.duplicate();
        for table in &mut cache.tables {
            table.blocks.truncate(length.div_ceil(PAGE_TOKENS) as usize);
        }
        cache
    }
}

#[derive(Debug)]
pub(super) struct Pools {
    pub specs: Vec<PoolSpec>,
    pub allocators: Vec<Allocator>,
}

impl Pools {
    pub fn new(specs: Vec<PoolSpec>) -> Self {
        Self { allocators: specs.iter().map(|_| Allocator::default()).collect(), specs }
    }

    /// Whether any pool holds a sliding window or a recurrent state, neither of which can be rewound.
    pub fn needs_checkpoints(&self) -> bool {
        !self.specs.iter().all(PoolSpec::is_full_attention)
    }

    pub fn empty_cache(&self) -> SequenceCache {
        SequenceCache { tables: vec![BlockTable::default(); self.specs.len()], may_append: false }
    }

    pub fn retain(&mut self, blocks: impl IntoIterator<Item = Block>, holder: Holder) {
        for block in blocks {
            self.allocators[block.pool].retain(block.index, holder);
        }
    }

    pub fn release(&mut self, blocks: impl IntoIterator<Item = Block>, holder: Holder) {
        for block in blocks {
            self.allocators[block.pool].release(block.index, holder);
        }
    }

    /// The size of the blocks that `count` counts in each pool.
    pub fn bytes(&self, count: impl Fn(&Allocator) -> u32) -> u64 {
        let pools = self.specs.iter().zip(&self.allocators);
        pools.map(|(spec, allocator)| spec.block_bytes * u64::from(count(allocator))).sum()
    }

    /// How many free blocks of `pool` a sequence needs in order to write `positions`.
    pub fn blocks_needed(&self, cache: &SequenceCache, pool: usize, positions: &Range<u32>) -> u32 {
        self.blocks_missing(cache, pool, positions.end)
            + u32::from(self.must_copy(cache, pool, positions.start))
    }

    /// Gives a sequence blocks of its own for `positions`. A shared block that it must change is replaced by
    /// a copy (copy-on-write), which is added to `copies`.
    pub fn allocate(
        &mut self,
        cache: &mut SequenceCache,
        positions: &Range<u32>,
        copies: &mut Vec<BlockCopy>,
    ) {
        for pool in 0..self.specs.len() {
            let must_copy = self.must_copy(cache, pool, positions.start);
            let missing = self.blocks_missing(cache, pool, positions.end);
            let allocator = &mut self.allocators[pool];
            let blocks = &mut cache.tables[pool].blocks;
            if must_copy && let Some(last) = blocks.back_mut() {
                let shared = std::mem::replace(last, allocator.allocate());
                copies.push(BlockCopy { pool: self.specs[pool].pool, from: shared, to: *last });
                allocator.release(shared, Holder::Sequence);
            }
            blocks.extend((0..missing).map(|_| allocator.allocate()));
        }
        cache.may_append = true;
    }

    fn blocks_missing(&self, cache: &SequenceCache, pool: usize, length: u32) -> u32 {
        let table = &cache.tables[pool];
        let needed = if self.specs[pool].pool == Pool::StateSlots { 1 } else { length.div_ceil(PAGE_TOKENS) };
        needed.saturating_sub(table.skipped + table.blocks.len() as u32)
    }

    /// Whether a write from `position` on would change what another holder of the last block sees. Any write
    /// changes all of a recurrent state, but only the rest of a page.
    fn must_copy(&self, cache: &SequenceCache, pool: usize, position: u32) -> bool {
        let only_appends = cache.may_append || position.is_multiple_of(PAGE_TOKENS);
        let overwrites = self.specs[pool].pool == Pool::StateSlots || !only_appends;
        let last = cache.tables[pool].blocks.back();
        overwrites && last.is_some_and(|&block| self.allocators[pool].is_shared(block))
    }

    /// Frees the sliding-window pages that no token at `position` or later attends to.
    pub fn free_outside_window(&mut self, cache: &mut SequenceCache, position: u32) {
        for (pool, table) in cache.tables.iter_mut().enumerate() {
            let spec = &self.specs[pool];
            let first_visible = spec.first_visible_page(position);
            let mut outside = table.blocks.drain(..first_visible.saturating_sub(table.skipped) as usize);
            if spec.has_sinks && table.skipped == 0 {
                table.sink_page = outside.next();
            }
            for page in outside {
                self.allocators[pool].release(page, Holder::Sequence);
            }
            table.skipped = table.skipped.max(first_visible);
        }
    }

    /// What a checkpoint at `length` must keep: the recurrent state, and the pages of each sliding window.
    /// The caller must take references to them.
    pub fn checkpoint(&self, cache: &SequenceCache, length: u32) -> SequenceCache {
        let mut checkpoint = self.empty_cache();
        for (pool, table) in cache.tables.iter().enumerate() {
            let spec = &self.specs[pool];
            if spec.pool == Pool::StateSlots {
                checkpoint.tables[pool] = table.clone();
            } else if spec.window.is_some() {
                let skipped = spec.first_visible_page(length);
                let start = skipped - table.skipped;
                let end = length.div_ceil(PAGE_TOKENS) - table.skipped;
                let blocks = table.blocks.range(start as usize..end as usize).copied().collect();
                let mut sink_page = None;
                if spec.has_sinks && skipped > 0 {
                    sink_page = table.sink_page.or(table.blocks.front().copied());
                }
                checkpoint.tables[pool] = BlockTable { skipped, sink_page, blocks };
            }
        }
        checkpoint
    }

    pub fn step_blocks(&self, cache: &SequenceCache) -> StepBlocks {
        let mut blocks = StepBlocks { block_tables: Vec::new(), state_slot: 0 };
        for (table, spec) in cache.tables.iter().zip(&self.specs) {
            match spec.pool {
                Pool::StateSlots => blocks.state_slot = table.blocks[0],
                Pool::Pages(_) => {
                    // Only the first of the skipped pages is ever read, and only if it holds the sinks.
                    let skipped = repeat_n(table.sink_page.unwrap_or(0), table.skipped as usize);
                    blocks.block_tables.push(skipped.chain(table.blocks.iter().copied()).collect());
                }
            }
        }
        blocks
    }
}
