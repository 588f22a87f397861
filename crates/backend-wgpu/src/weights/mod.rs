//! Weights on the device: where they go, and how they get there.

mod constants;
mod layout;
mod placement;

pub use constants::{Constant, Constants, Vectors};
pub use layout::{CHUNK, Layout};
pub use placement::{Placement, Shard, expert_count, product, siblings};
use rayon::prelude::*;
use weftline_kernels::Weight;

use crate::buffers::{Buffers, Resource};

/// Repacks whole rows of `weight` from `first_row` on, and queues their writes to its `shards`.
pub fn upload(
    queue: &wgpu::Queue,
    buffers: &Buffers,
    weight: &Weight,
    shards: &[Shard],
    first_row: u32,
    bytes: &[u8],
) {
    let stored_row = weight.row_bytes();
    let end_row = first_row + (bytes.len() / stored_row) as u32;
    for shard in shards {
        let rows = first_row.max(shard.first_row)..end_row.min(shard.first_row + shard.rows);
        if rows.is_empty() {
            continue;
        }
        let stored = &bytes[(rows.start - first_row) as usize * stored_row..][..rows.len() * stored_row];
        let row_bytes = shard.layout.row_bytes() as usize;
        let mut packed = vec![0; rows.len() * row_bytes];
        let pairs = stored.par_chunks(stored_row).zip(packed.par_chunks_mut(row_bytes));
        pairs.with_min_len(16).for_each(|(stored, row)| shard.layout.repack(stored, row));
        let offset = shard.offset + u64::from(rows.start - shard.first_row) * row_bytes as u64;
        queue.write_buffer(&buffers[Resource::Weights(shard.buffer)], offset, &packed);
    }
}
