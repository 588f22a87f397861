//! Vulkan features that wgpu does not expose: pipelines without bounds checks, and the memory budget.

use ash::vk;

use super::Api;

/// Opens `adapter` as wgpu would, plus the extension that lets a pipeline run without bounds checks. Returns `None`
/// if `adapter` is not a Vulkan adapter with that extension, or cannot be opened that way.
pub fn open_device(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Option<(wgpu::Device, wgpu::Queue)> {
    const EXTENSION: &std::ffi::CStr = ash::ext::pipeline_robustness::NAME;
    let mut feature = vk::PhysicalDevicePipelineRobustnessFeaturesEXT::default().pipeline_robustness(true);
    // SAFETY: the callback only adds an extension that the adapter has, and the one feature that the extension
    // must support, which outlives the call. The device is made from this adapter, with the descriptor's features.
    unsafe {
        let hal = adapter
            .as_hal::<Api>()
            .filter(|hal| hal.physical_device_capabilities().supports_extension(EXTENSION))?;
        let feature = std::ptr::from_mut(&mut feature);
        let extend: Box<wgpu::hal::vulkan::CreateDeviceCallback<'_>> = Box::new(move |device| {
            device.extensions.push(EXTENSION);
            *device.create_info = device.create_info.push_next(&mut *feature);
        });
        let opened = hal.open_with_callback(
            descriptor.required_features,
            &descriptor.required_limits,
            &descriptor.memory_hints,
            Some(extend),
        );
        adapter.create_device_from_hal(opened.ok()?, descriptor).ok()
    }
}

/// The free bytes of the adapter's largest heap, or `None` if the adapter is not a Vulkan one.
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
    // An integrated GPU may have a small heap of its own, but uses the host's memory just as fast.
    let discrete = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
    let mut largest = None;
    for (index, heap) in memory.memory_heaps_as_slice().iter().enumerate() {
        if discrete && !heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL) {
            continue;
        }
        let free = if has_budget {
            budget.heap_budget[index].saturating_sub(budget.heap_usage[index])
        } else {
            heap.size
        };
        largest = largest.max(Some(free));
    }
    largest
}
