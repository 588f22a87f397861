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

    /// The bytes that `resource` can hold, if it exists.
    pub fn size(&self, resource: Resource) -> Option<u64> {
        self.buffers.get(&resource).map(|buffer| buffer.size() - self.guard())
    }

    /// Makes `resource` at least `bytes` long. In a browser, a lack of memory leaves an invalid buffer in its place,
    /// so this is only for contents that a failed step may lose.
    pub fn ensure(&mut self, resource: Resource, bytes: u64) -> Result<()> {
        if self.size(resource).is_none_or(|size| size < bytes) {
            let buffer = self.replacement(resource, bytes)?;
            self.replace(resource, buffer)?;
        }
        Ok(())
    }

    /// Moves `resource` to a buffer of `bytes`. The old buffer stays until the device has confirmed the new one,
    /// and is then freed at once, so no recording may refer to it.
    pub async fn resize(&mut self, resource: Resource, bytes: u64) -> Result<()> {
        let device = &self.context.device;
        let (buffer, verdict) = device.guarded(resource.describe(), || self.replacement(resource, bytes));
        let buffer = buffer?;
        verdict.await?;
        if let Some(old) = self.replace(resource, buffer)? {
            // A browser would keep the memory until it next collects garbage.
            old.destroy();
        }
        Ok(())
    }

    /// Frees at once each buffer for which `condition` holds. No recording may refer to them.
    pub fn free_if(&mut self, condition: impl Fn(Resource) -> bool) {
        // The queue may still hold writes to these buffers, which must not outlive them.
        let _ = self.context.device.queue.submit([]);
        for (resource, buffer) in self.buffers.extract_if(|&resource, _| condition(resource)) {
            self.written.remove(&resource);
            buffer.destroy();
        }
    }

    /// A new buffer of `bytes` for `resource`. If the contents of `resource` persist, it holds as much of them as fits.
    fn replacement(&self, resource: Resource, bytes: u64) -> Result<wgpu::Buffer> {
        let limit = self.limit();
        if bytes > limit {
            let what = resource.describe();
            return Err(Error::Unsupported(format!(
                "{what} needs {bytes} bytes in one buffer, but this GPU binds at most {limit}"
            )));
        }
        let device = &self.context.device;
        let guard = self.guard();
        let bytes = bytes.max(256).next_multiple_of(16);
        let buffer = device.storage(resource.describe(), bytes + guard)?;

        // wgpu zeroes a buffer when it first sees it used, which could be after a replayed step has written it.
        let mut encoder = device.encoder();
        let zeroed = if guard > 0 && resource.starts_undefined() { 0 } else { bytes };
        if zeroed > 0 {
            encoder.clear_buffer(&buffer, 0, Some(zeroed));
        }
        if guard > 0 {
            device.queue.write_buffer(&buffer, zeroed, &vec![POISON; (buffer.size() - zeroed) as usize]);
        }
        if let Some(old_bytes) = self.size(resource).filter(|_| resource.persists()) {
            encoder.copy_buffer_to_buffer(&self[resource], 0, &buffer, 0, old_bytes.min(bytes));
        }
        let _ = device.queue.submit([encoder.finish()]);
        Ok(buffer)
    }

    /// Makes `buffer` that of `resource`, and returns the one before.
    fn replace(&mut self, resource: Resource, buffer: wgpu::Buffer) -> Result<Option<wgpu::Buffer>> {
        if self.contains(resource) {
            // A replayed step may still be using the old buffer, unknown to wgpu.
            self.context.device.wait(None)?;
            self.replaced = true;
        }
        self.written.remove(&resource);
        Ok(self.buffers.insert(resource, buffer))
    }

    /// Makes `items` the start of a table. In steady decoding they do not change, and nothing is done.
    pub fn write<T: bytemuck::Pod>(&mut self, table: Resource, items: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(items);
        if self.written.get(&table).is_none_or(|written| written != bytes) {
            let length = bytes.len() as u64;
            let roomy = length.max(1 << 16).next_power_of_two().min(self.limit());
            self.ensure(table, roomy.max(length))?;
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
