//! Replay: the same WGSL, compiled by naga and recorded once into a Vulkan secondary command buffer.
//! wgpu still owns the device, the buffers and the queue; its command buffers only call ours.
#![allow(unsafe_code, reason = "Vulkan is a C API")]

mod pipeline;
mod recording;

use ash::vk;
pub use pipeline::Pipeline;
pub use recording::Recording;
use weftline_kernels::Error;
use wgpu::hal::api::Vulkan as Api;

use crate::context::Device;

/// The raw side of a wgpu device.
pub struct Vulkan {
    /// Keeps `raw` alive.
    device: Device,
    raw: ash::Device,
    queue_family: u32,
}

impl Vulkan {
    /// `None` unless the device is Vulkan 1.3, whose core has all that naga's output needs.
    pub fn new(device: &Device) -> Option<Self> {
        // SAFETY: the handle is only used while `self.device` keeps it alive, and is never destroyed here.
        let hal = unsafe { device.raw.as_hal::<Api>() }?;
        let instance = hal.shared_instance();
        // SAFETY: the physical device belongs to this instance.
        let properties =
            unsafe { instance.raw_instance().get_physical_device_properties(hal.raw_physical_device()) };
        let recent = properties.api_version.min(instance.instance_api_version()) >= vk::API_VERSION_1_3;
        recent.then(|| Self {
            device: device.clone(),
            raw: hal.raw_device().clone(),
            queue_family: hal.queue_family_index(),
        })
    }

    fn error(&self, what: &str, code: vk::Result) -> Error {
        match code {
            vk::Result::ERROR_DEVICE_LOST => self.device.lost(),
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
                Error::OutOfMemory(what.into())
            }
            _ => Error::Device(format!("{what}: {code}")),
        }
    }
}

/// The free bytes of the adapter's largest heap, if it is a Vulkan one.
pub fn free_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    // SAFETY: the handles are only used to query properties, while the guard lives.
    let hal = unsafe { adapter.as_hal::<Api>() }?;
    let has_budget = hal.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    if hal.shared_instance().instance_api_version() < vk::API_VERSION_1_1 {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        query = query.push_next(&mut budget);
    }
    // SAFETY: the call is core in Vulkan 1.1, and the budget is chained only where its extension exists.
    unsafe {
        hal.shared_instance()
            .raw_instance()
            .get_physical_device_memory_properties2(hal.raw_physical_device(), &mut query)
    };
    let memory = query.memory_properties;
    // An integrated GPU may have a small heap of its own, and use the host's as fast.
    let discrete = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let usable =
        heaps.filter(|(_, heap)| !discrete || heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    usable
        .map(
            |(i, heap)| {
                if has_budget {
                    budget.heap_budget[i].saturating_sub(budget.heap_usage[i])
                } else {
                    heap.size
                }
            },
        )
        .max()
}
