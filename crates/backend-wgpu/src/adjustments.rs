//! Decides where on the device each sampler keeps its *adjustments*: its repetition penalties and logit biases.
//!
//! A sampler with adjustments takes a row of the adjustment table, with an entry for every token of the vocabulary.
//! Other samplers take no row. The table is split into shards that each fit one binding. The lowest free row is
//! used first, so memory follows the number of samplers with adjustments rather than the number of slots.

use std::collections::BTreeSet;

use weftline_kernels::{Program, Step};
use weftline_shaders::shared::{Adjustment, TokenAdjustment};

use crate::lower::{adjusts, new_samplers};

/// The location of one sampler's row in the adjustment table.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub shard: u32,
    /// The index of the row's first entry in its shard.
    pub offset: u32,
}

/// Assigns the rows of the adjustment table to sequence slots.
pub struct AdjustmentTable {
    /// The entries in a row: the largest vocabulary of any plan.
    row_length: u32,
    rows_per_shard: u32,
    row_of_slot: Vec<Option<u32>>,
    free_rows: BTreeSet<u32>,
}

impl AdjustmentTable {
    /// A table for `slots` slots, whose shards stay within `max_bytes` unless a single row exceeds that.
    pub fn new(program: &Program, slots: u32, max_bytes: u64) -> Self {
        let vocabularies = program.plans().filter_map(|(_, plan)| Some(plan.width(plan.logits()?)));
        let row_length = vocabularies.max().unwrap_or(1);
        let rows_per_shard = max_bytes / Self::listed_bytes(row_length);
        Self {
            row_length,
            rows_per_shard: rows_per_shard.clamp(1, slots.into()) as u32,
            row_of_slot: vec![None; slots as usize],
            free_rows: (0..slots).collect(),
        }
    }

    /// The largest size of the list from which a new row is filled. The list may name every token, and is then
    /// larger than the row itself.
    fn listed_bytes(row_length: u32) -> u64 {
        u64::from(row_length) * size_of::<TokenAdjustment>() as u64
    }

    /// The most bytes that a shard, or the list that fills it, can take.
    pub fn largest_need(&self) -> u64 {
        u64::from(self.rows_per_shard) * Self::listed_bytes(self.row_length)
    }

    /// Frees the rows of the samplers that `step` replaces, and assigns rows to the new samplers that need one.
    pub fn assign(&mut self, step: &Step) {
        for (slot, _, _) in new_samplers(step) {
            self.free_rows.extend(self.row_of_slot[slot as usize].take());
        }
        for (slot, sampler, _) in new_samplers(step) {
            if adjusts(sampler) {
                self.row_of_slot[slot as usize] = self.free_rows.pop_first();
            }
        }
    }

    /// Frees every row.
    pub fn clear(&mut self) {
        self.free_rows.extend(self.row_of_slot.iter_mut().filter_map(Option::take));
    }

    pub fn location(&self, slot: u32) -> Option<Location> {
        let row = self.row_of_slot[slot as usize]?;
        Some(Location {
            shard: row / self.rows_per_shard,
            offset: row % self.rows_per_shard * self.row_length,
        })
    }

    /// The shard whose dispatches sample for `slot`. Slots without a row belong to the first shard.
    pub fn shard_of(&self, slot: u32) -> u32 {
        self.location(slot).map_or(0, |location| location.shard)
    }

    /// The number of shards that covers every slot that samples in `step`. It is at least 1.
    pub fn shards_for(&self, step: &Step) -> u32 {
        let sampling = step.sequences.iter().filter(|sequence| sequence.sampling.is_some());
        1 + sampling.map(|sequence| self.shard_of(sequence.slot)).max().unwrap_or(0)
    }

    /// The size of a shard that holds the row at `location`. Shards grow by doubling, up to their full size.
    pub fn shard_bytes(&self, location: Location) -> u64 {
        let rows = (location.offset / self.row_length + 1).next_power_of_two().min(self.rows_per_shard);
        u64::from(rows) * u64::from(self.row_length) * size_of::<Adjustment>() as u64
    }
}
