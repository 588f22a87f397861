//! Decides where each sampler keeps its penalties and biases on the device.
//!
//! A sampler that has any takes a row of the table of adjustments, with an entry for every token of the vocabulary.
//! Other samplers take no row. The table is cut into shards that each fit one binding, and the lowest free row is
//! used first, so memory follows the number of such samplers rather than the number of slots.

use std::collections::BTreeSet;

use weftline_kernels::{Program, Step};
use weftline_shaders::shared::{Adjustment, Listed};

use crate::lower::{adjusts, new_samplers};

/// Where one sampler's row is.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub shard: u32,
    /// The index of the row's first entry in its shard.
    pub offset: u32,
}

/// Which row of the table each slot has.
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

    /// The host fills a new row from a list, which may name every token and is then larger than the row itself.
    fn listed_bytes(row_length: u32) -> u64 {
        u64::from(row_length) * size_of::<Listed>() as u64
    }

    /// The most bytes that a shard, or the list that fills it, can take.
    pub fn largest_need(&self) -> u64 {
        u64::from(self.rows_per_shard) * Self::listed_bytes(self.row_length)
    }

    /// Takes back the rows of the samplers that `step` replaces, and gives rows to its new ones that need them.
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

    /// Takes back every row.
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

    /// The shard whose dispatches sample for `slot`. Slots without a row go with the first.
    pub fn shard_of(&self, slot: u32) -> u32 {
        self.location(slot).map_or(0, |location| location.shard)
    }

    /// How many shards it takes to reach every slot that samples in `step`; at least 1.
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
