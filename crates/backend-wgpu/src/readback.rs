//! Brings parts of device buffers back to the host, through staging buffers that are used again.

use std::future::ready;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;
use weftline_kernels::{Pending, Result, SampledTokens};
use weftline_shaders::shared::{NO_CANDIDATE, NON_FINITE, NONE};

use crate::device::{Device, lock};

/// Enough for the steps that can be in flight.
const KEPT: usize = 4;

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

    /// Submits `commands`, and then reads the `parts`, each as words.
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

    /// How many of the first `parts` share one staging buffer; at least one.
    fn parts_that_fit(&self, parts: &[Part<'_>]) -> usize {
        let mut total = 0;
        let overflow = parts.iter().position(|(_, range)| {
            total += range.end - range.start;
            total > self.max_bytes
        });
        overflow.unwrap_or(parts.len()).max(1)
    }

    /// Adds copies of `parts` into one staging buffer to `commands`. Await their words after the commands have run.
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
        for ((buffer, range), &length) in parts.iter().zip(&lengths).filter(|(_, length)| **length > 0) {
            encoder.copy_buffer_to_buffer(buffer, range.start, &staging, offset, length);
            offset += length;
        }
        let (sender, mapped) = oneshot::channel();
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, ..total, move |result| {
            let _ = sender.send(result);
        });
        commands.push(encoder.finish());

        let device = device.clone();
        let pool = self.clone();
        Ok(Box::pin(async move {
            mapped.await.ok().and_then(Result::ok).ok_or_else(|| device.lost())?;
            let view = staging.get_mapped_range(..total).map_err(|_| device.lost())?;
            let mut rest = &view[..];
            let mut next =
                |length| bytemuck::pod_collect_to_vec(rest.split_off(..length as usize).unwrap_or_default());
            let words = lengths.into_iter().map(&mut next).collect();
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
                bytes.max(1 << 14),
                wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            ),
        }
    }

    fn give_back(&self, buffer: wgpu::Buffer) {
        let mut idle = lock(&self.idle);
        idle.insert(0, buffer);
        idle.truncate(KEPT);
    }
}

/// The last `count` results in one sequence's `record`: how far its ring is filled, then the ring.
pub fn sampled(record: &[u32], count: usize) -> SampledTokens {
    let mut sampled = SampledTokens::default();
    let ring = &record[1..];
    for &result in ring.iter().cycle().skip(record[0] as usize + ring.len() - count).take(count) {
        match result {
            NONE => {}
            NON_FINITE => sampled.fault = Some(weftline_sampling::Error::NonFinite),
            NO_CANDIDATE => sampled.fault = Some(weftline_sampling::Error::NoCandidate),
            token => sampled.tokens.push(token),
        }
    }
    sampled
}
