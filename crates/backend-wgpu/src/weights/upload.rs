//! Repacks weights straight into staging memory, while the device copies the chunk before.

use rayon::prelude::*;
use weftline_kernels::{Error, Pending, Result, Weight};
use wgpu::util::StagingBelt;

use super::Shard;
use crate::buffers::Buffers;
use crate::device::Device;
use crate::resource::Resource;

/// Room for one of the engine's chunks, which repacking makes slightly larger.
const STAGING_BYTES: u64 = 20 << 20;
/// One task's share: it stays in a core's cache between the repacking and the copy.
const TASK_BYTES: usize = 1 << 17;

/// Holds its staging memory until it is dropped.
pub struct Uploader {
    device: Device,
    belt: StagingBelt,
    latest: Option<Pending<()>>,
}

impl Uploader {
    /// For `bytes` of weights in all.
    pub fn new(device: &Device, bytes: u64) -> Self {
        Self {
            device: device.clone(),
            belt: StagingBelt::new(device.raw.clone(), STAGING_BYTES.min(bytes)),
            latest: None,
        }
    }

    /// Sends whole rows of `weight` from `first_row` on to its `shards`. It returns the end of the upload before.
    pub fn send(
        &mut self,
        buffers: &Buffers,
        weight: &Weight,
        shards: &[Shard],
        first_row: u32,
        bytes: &[u8],
    ) -> Result<Option<Pending<()>>> {
        let (stored_row, mut encoder) = (weight.row_bytes(), self.device.encoder());
        let end_row = first_row + (bytes.len() / stored_row) as u32;
        for shard in shards {
            let (rows, row_bytes) = (
                first_row.max(shard.first_row)..end_row.min(shard.first_row + shard.rows),
                u64::from(shard.layout.row_bytes()),
            );
            let Some(size) = wgpu::BufferSize::new(rows.len() as u64 * row_bytes) else { continue };
            let stored = &bytes[(rows.start - first_row) as usize * stored_row..][..rows.len() * stored_row];
            let target = &buffers[Resource::Weights(shard.buffer)];
            let offset = shard.offset + u64::from(rows.start - shard.first_row) * row_bytes;
            let no_memory = || Error::OutOfMemory("the upload of the weights".into());
            if cfg!(target_arch = "wasm32") {
                // A browser has staging memory of its own, and a failure to map ours would be a panic.
                let mut view =
                    self.device.queue.write_buffer_with(target, offset, size).ok_or_else(no_memory)?;
                repack(shard, stored, stored_row, view.slice(..));
            } else {
                let staging = self.belt.allocate(size, wgpu::BufferSize::new(16).unwrap_or(size));
                let mut view = staging.get_mapped_range_mut().map_err(|_| no_memory())?;
                repack(shard, stored, stored_row, view.slice(..));
                encoder.copy_buffer_to_buffer(staging.buffer(), staging.offset(), target, offset, size.get());
            }
        }
        self.belt.finish_and_recall_on_submit(&encoder);
        Ok(self.latest.replace(self.device.submit(vec![encoder.finish()])))
    }
}

fn repack(shard: &Shard, stored: &[u8], stored_row: usize, mut staging: wgpu::WriteOnly<'_, [u8]>) {
    let (layout, row_bytes) = (shard.layout, shard.layout.row_bytes() as usize);
    let pieces = stored.chunks(TASK_BYTES.div_ceil(row_bytes) * stored_row);
    let tasks: Vec<_> = pieces
        .filter_map(|rows| Some((rows, staging.split_off(..rows.len() / stored_row * row_bytes)?)))
        .collect();
    tasks.into_par_iter().for_each(|(rows, mut staging)| {
        // Staging memory may be write-combined, so it is written once and in order.
        let mut packed = vec![0; staging.len()];
        rows.chunks(stored_row)
            .zip(packed.chunks_mut(row_bytes))
            .for_each(|(stored, row)| layout.repack(stored, row));
        staging.copy_from_slice(&packed);
    });
}
