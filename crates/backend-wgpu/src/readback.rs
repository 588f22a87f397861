//! Brings parts of device buffers back to the host, through staging buffers that are used again.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;
use weftline_kernels::{Capacity, Drawn, MAX_DRAFTS, Pending, Result};
use weftline_shaders::shared::{NO_CANDIDATE, NON_FINITE, NONE};

use crate::device::{Device, lock};

/// Enough for the steps that can be in flight.
const KEPT: usize = 4;

/// Idle staging buffers.
#[derive(Clone, Default)]
pub struct Staging(Arc<Mutex<Vec<wgpu::Buffer>>>);

impl Staging {
    /// Submits `commands`, and then reads the `parts`, each as words.
    pub fn submit(
        &self,
        device: &Device,
        mut commands: Vec<wgpu::CommandBuffer>,
        parts: &[(&wgpu::Buffer, Range<u64>)],
    ) -> Result<Pending<Vec<Vec<u32>>>> {
        let lengths: Vec<u64> = parts.iter().map(|(_, range)| range.end - range.start).collect();
        let total = lengths.iter().sum();
        if total == 0 {
            let done = device.submit(commands);
            return Ok(Box::pin(async move { done.await.map(|()| vec![Vec::new(); lengths.len()]) }));
        }
        let (staging, mut encoder, mut offset) = (self.take(device, total)?, device.encoder(), 0);
        for ((buffer, range), &length) in parts.iter().zip(&lengths).filter(|(_, length)| **length > 0) {
            encoder.copy_buffer_to_buffer(buffer, range.start, &staging, offset, length);
            offset += length;
        }
        let (sender, mapped) = oneshot::channel();
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, ..total, move |result| {
            let _ = sender.send(result);
        });
        commands.push(encoder.finish());
        let (done, device, idle) = (device.submit(commands), device.clone(), self.clone());

        Ok(Box::pin(async move {
            done.await?;
            mapped.await.ok().and_then(Result::ok).ok_or_else(|| device.lost())?;
            let view = staging.get_mapped_range(..total).map_err(|_| device.lost())?;
            let mut rest = &view[..];
            let mut next =
                |length| bytemuck::pod_collect_to_vec(rest.split_off(..length as usize).unwrap_or_default());
            let words = lengths.into_iter().map(&mut next).collect();
            drop(view);
            staging.unmap();
            idle.give_back(staging);
            Ok(words)
        }))
    }

    fn take(&self, device: &Device, bytes: u64) -> Result<wgpu::Buffer> {
        let mut idle = lock(&self.0);
        match idle.iter().position(|buffer| buffer.size() >= bytes) {
            Some(index) => Ok(idle.remove(index)),
            None => device.buffer(
                "results",
                bytes.max(1 << 14),
                wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            ),
        }
    }

    fn give_back(&self, buffer: wgpu::Buffer) {
        let mut idle = lock(&self.0);
        idle.insert(0, buffer);
        idle.truncate(KEPT);
    }
}

/// The most results that one step can give a sequence.
pub fn ring_length(capacity: Capacity) -> u32 {
    capacity.repeats.max(MAX_DRAFTS + 1)
}

/// The last `count` results in one sequence's `record`: how far its ring is filled, then the ring.
pub fn drawn(record: &[u32], count: usize) -> Drawn {
    let (mut drawn, ring) = (Drawn::default(), &record[1..]);
    for &result in ring.iter().cycle().skip(record[0] as usize + ring.len() - count).take(count) {
        match result {
            NONE => {}
            NON_FINITE => drawn.fault = Some(weftline_sampling::Error::NonFinite),
            NO_CANDIDATE => drawn.fault = Some(weftline_sampling::Error::NoCandidate),
            token => drawn.tokens.push(token),
        }
    }
    drawn
}
