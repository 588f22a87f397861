//! Asks each graphics API for the facts about a GPU that wgpu does not pass on.

#[cfg(windows)]
mod dx12;
#[cfg(target_os = "macos")]
mod metal;
#[cfg(replay)]
mod vulkan;
#[cfg(target_arch = "wasm32")]
pub mod web;

/// What the driver tells about a GPU. A field has its default value where the API does not tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hardware {
    /// The bytes that this process can still allocate without being paged out.
    pub free_memory: Option<u64>,
    /// The number of multiprocessors: NVIDIA's SMs, AMD's CUs, or Apple's and Arm's GPU cores.
    pub compute_units: Option<u32>,
    /// The threads of a subgroup, if that number is fixed although wgpu reports a range.
    pub subgroup_size: Option<u32>,
    /// Whether the packed int8 dot product is known to be one instruction, rather than an emulation.
    pub accelerates_packed_dot: bool,
}

impl Hardware {
    pub fn of(adapter: &wgpu::Adapter) -> Self {
        let hardware = match adapter.get_info().backend {
            #[cfg(replay)]
            wgpu::Backend::Vulkan => vulkan::query(adapter),
            #[cfg(target_os = "macos")]
            wgpu::Backend::Metal => metal::query(adapter),
            #[cfg(windows)]
            wgpu::Backend::Dx12 => dx12::query(adapter),
            _ => None::<Self>,
        };
        hardware.unwrap_or_default()
    }
}

/// Whether `device` has cooperative matrices of `side` by `side`, with factors in f16 and sums in f32.
pub fn has_matrices(adapter: &wgpu::Adapter, device: &wgpu::Device, side: u32) -> bool {
    #[cfg(target_arch = "wasm32")]
    if web::has_subgroup_matrices(device, side) {
        return true;
    }
    let is_wanted = |shape: &wgpu::CooperativeMatrixProperties| {
        [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
            && shape.ab_type == wgpu::CooperativeScalarType::F16
            && shape.cr_type == wgpu::CooperativeScalarType::F32
    };
    device.features().contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
        && adapter.cooperative_matrix_properties().iter().any(is_wanted)
}

/// A pool of memory that a GPU can allocate from: a Vulkan heap or a DXGI segment group.
#[cfg(any(replay, windows))]
#[derive(Clone, Copy)]
struct Heap {
    free: u64,
    /// Whether the heap is the GPU's own memory, rather than the host's.
    is_local: bool,
}

/// The bytes of `heaps` that a model can use at full speed.
#[cfg(any(replay, windows))]
fn usable_memory(heaps: &[Heap], device_type: wgpu::DeviceType) -> Option<u64> {
    if device_type == wgpu::DeviceType::IntegratedGpu {
        // The heaps are separate parts of the host's memory: one that the firmware sets aside, and one that is shared.
        return heaps.iter().map(|heap| heap.free).reduce(u64::saturating_add);
    }
    // A second local heap is a window on the first one, through which the host can write.
    heaps.iter().filter(|heap| heap.is_local).map(|heap| heap.free).max()
}

#[cfg(all(test, any(replay, windows)))]
mod tests {
    use wgpu::DeviceType::{DiscreteGpu, IntegratedGpu};

    use super::*;

    #[test]
    fn an_integrated_gpu_has_all_its_heaps_and_a_discrete_one_only_its_own() {
        let heaps =
            [(4000, true), (16_000, false), (250, true)].map(|(free, is_local)| Heap { free, is_local });
        assert_eq!(usable_memory(&heaps, IntegratedGpu), Some(20_250));
        assert_eq!(usable_memory(&heaps, DiscreteGpu), Some(4000));
        assert_eq!(usable_memory(&[], IntegratedGpu), None);
    }
}
