//! Lists the machine's adapters and chooses one.

use weftline_kernels::{Error, Result};

use crate::GpuOptions;

/// What kind of processor an adapter is, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum AdapterKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A virtual GPU, or one that the system does not describe.
    Other,
    /// The CPU, emulating a GPU.
    Software,
}

/// A GPU, as one graphics API sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adapter {
    /// Its place in [`adapters`].
    pub index: usize,
    /// As the driver gives it.
    pub name: String,
    /// Vulkan, Metal, DX12 or WebGPU.
    pub api: String,
    /// What it is.
    pub kind: AdapterKind,
    /// The driver's name and version.
    pub driver: String,
    /// Its optional abilities that matter for speed.
    pub features: Vec<&'static str>,
    /// Its free memory in bytes, where the API tells.
    pub memory: Option<u64>,
}

impl Adapter {
    pub(crate) fn describe(index: usize, adapter: &wgpu::Adapter) -> Self {
        use wgpu::Features;
        let info = adapter.get_info();
        let features = [
            (Features::SHADER_F16, "f16"),
            (Features::SUBGROUP, "subgroups"),
            (Features::EXPERIMENTAL_COOPERATIVE_MATRIX, "cooperative matrices"),
            (Features::TIMESTAMP_QUERY, "timestamps"),
        ];
        let api = match info.backend {
            wgpu::Backend::BrowserWebGpu => "WebGPU".into(),
            wgpu::Backend::Dx12 => "DX12".into(),
            other => format!("{other:?}"),
        };
        let kind = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => AdapterKind::Discrete,
            wgpu::DeviceType::IntegratedGpu => AdapterKind::Integrated,
            wgpu::DeviceType::Cpu => AdapterKind::Software,
            wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => AdapterKind::Other,
        };
        #[cfg(replay)]
        let memory = crate::record::free_memory(adapter);
        #[cfg(not(replay))]
        let memory = None;
        Self {
            index,
            name: if info.name.is_empty() { format!("{api} adapter") } else { info.name },
            api,
            kind,
            driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
            features: features.iter().filter(|f| adapter.features().contains(f.0)).map(|f| f.1).collect(),
            memory,
        }
    }
}

pub(crate) fn instance() -> wgpu::Instance {
    // Debug flags would load validation layers and slow every dispatch. `WGPU_*` variables can still set them.
    let flags = wgpu::InstanceFlags::empty();
    let descriptor =
        wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    wgpu::Instance::new(descriptor.with_env())
}

async fn list(instance: &wgpu::Instance) -> Vec<(Adapter, wgpu::Adapter)> {
    let found = if cfg!(target_arch = "wasm32") {
        // A browser has no list: it answers a preference with one adapter.
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let request = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        instance.request_adapter(&request).await.into_iter().collect()
    } else {
        instance.enumerate_adapters(wgpu::Backends::PRIMARY).await
    };
    found
        .into_iter()
        .enumerate()
        .map(|(index, adapter)| (Adapter::describe(index, &adapter), adapter))
        .collect()
}

/// Every adapter of this machine.
pub async fn adapters() -> Vec<Adapter> {
    list(&instance()).await.into_iter().map(|(description, _)| description).collect()
}

pub(crate) async fn choose(
    instance: &wgpu::Instance,
    options: &GpuOptions,
) -> Result<(Adapter, wgpu::Adapter)> {
    let all = list(instance).await;
    let names: Vec<_> =
        all.iter().map(|(adapter, _)| format!("{}: {}", adapter.index, adapter.name)).collect();
    let named = |adapter: &Adapter| match &options.device {
        Some(wanted) if wanted.parse::<usize>().is_ok_and(|index| index < names.len()) => {
            *wanted == adapter.index.to_string()
        }
        // A longer number is part of a name, such as 4090.
        Some(wanted) if wanted.len() < 3 && wanted.parse::<usize>().is_ok() => false,
        Some(wanted) => adapter.name.to_lowercase().contains(&wanted.to_lowercase()),
        None => true,
    };
    let best = all.into_iter().filter(|(adapter, _)| named(adapter)).min_by_key(|(adapter, _)| adapter.kind);
    Err(Error::Unsupported(match (best, &options.device) {
        (Some((adapter, _)), None) if adapter.kind == AdapterKind::Software && !options.allow_software => {
            format!("the only GPU adapter, {}, is a software one", adapter.name)
        }
        (Some(chosen), _) => return Ok(chosen),
        (None, Some(wanted)) if !names.is_empty() => {
            format!("no GPU adapter matches `{wanted}`; there are {}", names.join(", "))
        }
        (None, _) if cfg!(target_arch = "wasm32") => "this browser offers no WebGPU adapter".into(),
        (None, _) => "no GPU adapter was found; install a Vulkan, Metal or DX12 driver".into(),
    }))
}
