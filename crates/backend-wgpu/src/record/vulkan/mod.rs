//! Replay: the same WGSL, compiled by naga and recorded once into a Vulkan secondary command buffer.
//! wgpu still owns the device, the buffers and the queue; its command buffers only call ours.
#![allow(unsafe_code, reason = "Vulkan is a C API")]

mod device;
mod disk_cache;
mod pipeline;
mod recording;

use std::path::Path;

use ash::vk;
pub use device::{free_memory, open_device};
use disk_cache::DiskCache;
pub use pipeline::Pipeline;
pub use recording::Recording;
use weftline_kernels::Error;
use wgpu::hal::api::Vulkan as Api;

use crate::device::Device;

/// The raw side of a wgpu device.
pub struct Vulkan {
    /// Keeps `raw` alive.
    device: Device,
    raw: ash::Device,
    queue_family: u32,
    /// Whether pipelines can do without the bounds checks that wgpu turns on for the whole device.
    unchecked: bool,
    cache: vk::PipelineCache,
    disk: Option<DiskCache>,
}

impl Vulkan {
    /// `None` unless the device is Vulkan 1.3, whose core has all that naga's output needs.
    pub fn new(device: &Device, cache_folder: Option<&Path>) -> Option<Self> {
        // SAFETY: the handle is only used while `self.device` keeps it alive, and is never destroyed here.
        let hal = unsafe { device.raw.as_hal::<Api>() }?;
        let instance = hal.shared_instance();
        // SAFETY: the physical device belongs to this instance.
        let properties =
            unsafe { instance.raw_instance().get_physical_device_properties(hal.raw_physical_device()) };
        if properties.api_version.min(instance.instance_api_version()) < vk::API_VERSION_1_3 {
            return None;
        }
        let (disk, data) =
            cache_folder.map(|folder| DiskCache::open(folder, properties.pipeline_cache_uuid)).unzip();
        let data = data.unwrap_or_default();
        // SAFETY: the data is empty, or is what a driver gave, by its checksum.
        let cache = unsafe {
            hal.raw_device()
                .create_pipeline_cache(&vk::PipelineCacheCreateInfo::default().initial_data(&data), None)
        };
        Some(Self {
            device: device.clone(),
            raw: hal.raw_device().clone(),
            queue_family: hal.queue_family_index(),
            unchecked: hal.enabled_device_extensions().contains(&ash::ext::pipeline_robustness::NAME),
            cache: cache.unwrap_or_default(),
            disk: disk.filter(|_| cache.is_ok()),
        })
    }

    /// Keeps what has been compiled for the next run.
    pub fn save(&self) {
        let Some(disk) = &self.disk else { return };
        // SAFETY: with a file there is a cache, and Vulkan synchronises its use.
        if let Ok(data) = unsafe { self.raw.get_pipeline_cache_data(self.cache) } {
            disk.save(&data);
        }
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

impl Drop for Vulkan {
    fn drop(&mut self) {
        // SAFETY: nothing else can be using the cache any more.
        unsafe { self.raw.destroy_pipeline_cache(self.cache, None) };
    }
}
