//! Reads parts of device buffers back to the host, through staging buffers that are reused.

use std::future::ready;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;
use weftline_kernels::{Pending, Result};

use crate::device::{Device, lock};

/// The most idle staging buffers that are kept: enough for the steps that can be in flight.
const MAX_IDLE_BUFFERS: usize = 4;
/// The smallest staging buffer that is allocated, so that most readbacks can reuse any idle one.
const MIN_BUFFER_BYTES: u64 = 1 << 14;

/// A range of bytes in a device buffer.
type Part<'a> = (&'a wgpu::Buffer, Range<u64>);

/// The staging buffers of one runner. Clones share them.
#[derive(Clone)]
pub struct Staging {
    idle: Arc<Mutex<Vec<wgpu::Buffer>>>,
    /// The most bytes that several parts may take in one staging buffer.
    max_bytes: u64,
}

impl Staging {
    pub fn new(max_bytes: u64) -> Self {
        Self { idle: Arc::default(), max_bytes }
    }

    /// Submits `commands`, and then reads each of `parts` as 32-bit words.
    pub fn submit(
        &self,
        device: &Device,
        mut commands: Vec<wgpu::CommandBuffer>,
        mut parts: &[Part<'_>],
    ) -> Result<Pending<Vec<Vec<u32>>>> {
        let mut reads = Vec::new();
        while !parts.is_empty() {
            let (first, rest) = parts.split_at(self.parts_that_fit(parts));
            reads.push(self.read(device, &mut commands, first)?);
            parts = rest;
        }
        let done = device.submit(commands);
        Ok(Box::pin(async move {
            done.await?;
            let mut words = Vec::new();
            for read in reads {
                words.extend(read.await?);
            }
            Ok(words)
        }))
    }

    /// How many of the first `parts` fit one staging buffer. The result is at least 1.
    fn parts_that_fit(&self, parts: &[Part<'_>]) -> usize {
        let mut total = 0;
        for (index, (_, range)) in parts.iter().enumerate() {
            total += range.end - range.start;
            if total > self.max_bytes {
                return index.max(1);
            }
        }
        parts.len()
    }

    /// Appends to `commands` the copies of `parts` into one staging buffer. Await the result only after the
    /// commands have run.
    fn read(
        &self,
        device: &Device,
        commands: &mut Vec<wgpu::CommandBuffer>,
        parts: &[Part<'_>],
    ) -> Result<Pending<Vec<Vec<u32>>>> {
        let lengths: Vec<u64> = parts.iter().map(|(_, range)| range.end - range.start).collect();
        let total = lengths.iter().sum();
        if total == 0 {
            return Ok(Box::pin(ready(Ok(vec![Vec::new(); lengths.len()]))));
        }
        let staging = self.take(device, total)?;
        let mut encoder = device.encoder();
        let mut offset = 0;
        for ((buffer, range), &length) in parts.iter().zip(&lengths) {
            if length > 0 {
                encoder.copy_buffer_to_buffer(buffer, range.start, &staging, offset, length);
                offset += length;
            }
        }
        let (sender, mapped) = oneshot::channel();
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, ..total, move |result| {
            let _ = sender.send(result);
        });
        commands.push(encoder.finish());

        let device = device.clone();
        let pool = self.clone();
        Ok(Box::pin(async move {
            if !matches!(mapped.await, Ok(Ok(()))) {
                return Err(device.lost());
            }
            let view = staging.get_mapped_range(..total).map_err(|_| device.lost())?;
            let mut rest = &view[..];
            let mut words = Vec::new();
            for length in lengths {
                let (part, after) = rest.split_at(length as usize);
                words.push(bytemuck::pod_collect_to_vec(part));
                rest = after;
            }
            drop(view);
            staging.unmap();
            pool.give_back(staging);
            Ok(words)
        }))
    }

    fn take(&self, device: &Device, bytes: u64) -> Result<wgpu::Buffer> {
        let mut idle = lock(&self.idle);
        match idle.iter().position(|buffer| buffer.size() >= bytes) {
            Some(index) => Ok(idle.remove(index)),
            None => device.buffer(
                "results",
                bytes.max(MIN_BUFFER_BYTES),
                wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            ),
        }
    }

    fn give_back(&self, buffer: wgpu::Buffer) {
        let mut idle = lock(&self.idle);
        idle.insert(0, buffer);
        idle.truncate(MAX_IDLE_BUFFERS);
    }
}
