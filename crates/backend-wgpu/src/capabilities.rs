//! The limits and optional features of a device, as plain data.

pub use weftline_shaders::kernels::Cooperative;

use crate::hardware::{self, Hardware};
use crate::{Features, GpuOptions};

// PCI vendor ids.
const APPLE: u32 = 0x106b;
const NVIDIA: u32 = 0x10de;

/// The multiprocessors that are assumed where the driver does not tell. Both figures are at the top of their range,
/// because a small GPU loses little by having too many workgroups.
const INTEGRATED_COMPUTE_UNITS: u32 = 32;
const OTHER_COMPUTE_UNITS: u32 = 132;

/// Everything that lowering knows about a device.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Capabilities {
    /// The number of multiprocessors (SMs, CUs or GPU cores), or an estimate of it.
    pub compute_units: u32,
    /// The bytes of workgroup (shared) memory.
    pub workgroup_memory: u32,
    /// The most threads in a workgroup: a power of two, at least 128.
    pub threads: u32,
    /// The size in bytes of the largest buffer that a kernel can bind.
    pub binding: u64,
    /// The most buffers that a kernel can bind.
    pub bindings: u32,
    /// The size in bytes of the largest shard of anything that can be sharded: weights, penalties and readbacks.
    pub shard: u64,
    /// Whether `dot4I8Packed` exists and is worth using.
    pub packed_dot: bool,
    /// Whether the driver may be emulating `dot4I8Packed`, so that only a timing can tell whether floats are faster.
    pub may_emulate_packed_dot: bool,
    /// Whether kernels can use the type f16.
    pub halves: bool,
    /// The most threads that a subgroup may have, if the device has subgroup operations.
    pub subgroup: Option<u32>,
    /// The device's cooperative matrices (tensor cores), if kernels can use them.
    pub cooperative: Option<Cooperative>,
}

impl Capabilities {
    /// The optional features that a browser may have.
    pub const STANDARD: wgpu::Features = wgpu::Features::SHADER_F16.union(wgpu::Features::SUBGROUP);
    /// The features that cooperative matrices need.
    pub const COOPERATIVE: wgpu::Features =
        wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Self::STANDARD);

    /// The fewest workgroups that occupy the GPU. A grid may leave 3% of the multiprocessors idle, so that 128
    /// workgroups, a common number, count as enough for 132.
    pub fn busy_workgroups(&self) -> u32 {
        self.compute_units - self.compute_units / 32
    }

    /// The size of a workgroup that has no reason to be larger or smaller. WebGPU guarantees 256 threads, but Vulkan
    /// only 128.
    pub fn usual_threads(&self) -> u32 {
        self.threads.min(256)
    }

    pub fn of(
        adapter: &wgpu::Adapter,
        device: &wgpu::Device,
        packed_dot: bool,
        options: &GpuOptions,
    ) -> Self {
        let info = adapter.get_info();
        let limits = device.limits();
        let hardware = Hardware::of(adapter);
        let assumed_units = match info.device_type {
            wgpu::DeviceType::IntegratedGpu => INTEGRATED_COMPUTE_UNITS,
            _ => OTHER_COMPUTE_UNITS,
        };
        let compute_units =
            if options.smallest_device { 2 } else { hardware.compute_units.unwrap_or(assumed_units) };
        let subgroup = hardware.subgroup_size.unwrap_or(info.subgroup_max_size);
        // Kernels index words with a u32, and some drivers index bytes with an i32.
        let binding = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(i32::MAX as u64);

        let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);

        let offers = |&side: &u32| hardware::has_matrices(adapter, device, side);
        let usable = options.features == Features::Native
            && device.features().contains(Self::STANDARD)
            && limits.max_compute_workgroup_storage_size >= 32 << 10
            && threads >= 8 * subgroup;
        let side = if usable { [16, 8].into_iter().find(offers) } else { None };

        Self {
            compute_units: compute_units.max(1),
            workgroup_memory: limits.max_compute_workgroup_storage_size,
            threads: 1 << threads.ilog2(),
            binding,
            bindings: limits.max_storage_buffers_per_shader_stage,
            shard: binding.min(options.binding_limit.unwrap_or(u64::MAX)),
            // Apple's GPUs emulate the packed dot, and floats are faster there.
            packed_dot: packed_dot
                && options.features != Features::Minimal
                && info.vendor != APPLE
                && info.backend != wgpu::Backend::Metal,
            may_emulate_packed_dot: !hardware.accelerates_packed_dot,
            halves: device.features().contains(wgpu::Features::SHADER_F16),
            subgroup: device.features().contains(wgpu::Features::SUBGROUP).then_some(subgroup),
            cooperative: side.map(|side| Cooperative { side, subgroup, wide: info.vendor == NVIDIA }),
        }
    }
}
