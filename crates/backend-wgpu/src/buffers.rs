//! Every buffer of a runner, by name. Buffers grow with use.

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use weftline_kernels::{Error, Result};

use crate::GpuOptions;
use crate::capabilities::Capabilities;
use crate::context::Context;
use crate::resource::Resource;

/// The bytes after each buffer that no kernel may change, if the options ask for them.
pub const GUARD_BYTES: u64 = 1024;
/// Fills the guards and unwritten buffers. It is a NaN as f32, and two as f16.
pub const POISON: u8 = 0xff;

fn guard_bytes(options: &GpuOptions) -> u64 {
    if options.guard_bytes { GUARD_BYTES } else { 0 }
}

/// The most bytes that a buffer can hold, so that a kernel can still bind it with its guard.
pub fn max_buffer_bytes(capabilities: &Capabilities, options: &GpuOptions) -> u64 {
    (capabilities.binding - guard_bytes(options)) / 16 * 16
}

pub struct Buffers {
    context: Arc<Context>,
    buffers: HashMap<Resource, wgpu::Buffer>,
    /// What the host last wrote to each table.
    written: HashMap<Resource, Vec<u8>>,
    /// Whether a buffer was replaced, which outdates every recording.
    replaced: bool,
}

impl Index<Resource> for Buffers {
    type Output = wgpu::Buffer;

    fn index(&self, resource: Resource) -> &wgpu::Buffer {
        &self.buffers[&resource]
    }
}

impl Buffers {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, buffers: HashMap::new(), written: HashMap::new(), replaced: false }
    }

    /// Adds a buffer that never grows, and that the caller will write from end to end.
    pub fn add_fixed(&mut self, resource: Resource, what: &str, bytes: u64) -> Result<&wgpu::Buffer> {
        let buffer = self.context.device.storage(what, bytes)?;
        Ok(self.buffers.entry(resource).insert_entry(buffer).into_mut())
    }

    pub fn contains(&self, resource: Resource) -> bool {
        self.buffers.contains_key(&resource)
    }

    /// The most that [`ensure`](Self::ensure) can give.
    pub fn limit(&self) -> u64 {
        max_buffer_bytes(&self.context.capabilities, &self.context.options)
    }

    fn guard(&self) -> u64 {
        guard_bytes(&self.context.options)
    }

    /// Makes `resource` at least `bytes` long.
    pub fn ensure(&mut self, resource: Resource, bytes: u64) -> Result<()> {
        let (device, guard, old) = (&self.context.device, self.guard(), self.buffers.get(&resource));
        if old.is_some_and(|buffer| buffer.size() - guard >= bytes) {
            return Ok(());
        }
        if bytes > self.limit() {
            let (what, limit) = (resource.describe(), self.limit());
            return Err(Error::Unsupported(format!(
                "{what} needs {bytes} bytes in one buffer, but this GPU binds at most {limit}"
            )));
        }
        let bytes = bytes.max(256).next_multiple_of(16);
        let buffer = device.storage(resource.describe(), bytes + guard)?;

        // wgpu zeroes a buffer when it first sees it used, which could be after a replayed step has written it.
        let (mut encoder, poisoned) =
            (device.encoder(), if guard > 0 && resource.starts_undefined() { 0 } else { bytes });
        if poisoned > 0 {
            encoder.clear_buffer(&buffer, 0, Some(poisoned));
        }
        if guard > 0 {
            device.queue.write_buffer(&buffer, poisoned, &vec![POISON; (buffer.size() - poisoned) as usize]);
        }
        if let Some(old) = old.filter(|_| resource.persists()) {
            encoder.copy_buffer_to_buffer(old, 0, &buffer, 0, old.size() - guard);
        }
        let _ = device.queue.submit([encoder.finish()]);
        if old.is_some() {
            // A replayed step may still be using the old buffer, unknown to wgpu.
            device.wait(None)?;
            self.replaced = true;
        }
        self.written.remove(&resource);
        self.buffers.insert(resource, buffer);
        Ok(())
    }

    /// Makes `items` the start of a table. In steady decoding they do not change, and nothing is done.
    pub fn write<T: bytemuck::Pod>(&mut self, table: Resource, items: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(items);
        if self.written.get(&table).is_none_or(|written| written != bytes) {
            self.ensure(table, (bytes.len() as u64).max(1 << 16).next_power_of_two())?;
            self.context.device.queue.write_buffer(&self[table], 0, bytes);
            self.written.insert(table, bytes.to_vec());
        }
        Ok(())
    }

    /// Whether a buffer was replaced since the last call.
    pub fn take_replaced(&mut self) -> bool {
        std::mem::take(&mut self.replaced)
    }

    /// The buffers that end in a guard.
    pub fn guarded(&self) -> impl Iterator<Item = (Resource, &wgpu::Buffer)> {
        let has_guard = |resource: Resource| {
            self.guard() > 0 && !matches!(resource, Resource::Weights(_) | Resource::Constants(_))
        };
        self.buffers
            .iter()
            .map(|(&resource, buffer)| (resource, buffer))
            .filter(move |(resource, _)| has_guard(*resource))
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.values().map(wgpu::Buffer::size).sum()
    }
}
