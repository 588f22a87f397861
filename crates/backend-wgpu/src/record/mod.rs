//! Compiles shaders into pipelines, and records a list of dispatches with its buffers so that the list can run many
//! times.

mod portable;
#[cfg(replay)]
mod vulkan;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

#[cfg(all(replay, test))]
pub use vulkan::to_spirv;
#[cfg(replay)]
pub use vulkan::{MappedBuffer, open_device};
use web_time::Instant;
use weftline_kernels::{Error, Result};
use weftline_shaders::Shader;

use crate::GpuOptions;
use crate::device::{Device, lock};
use crate::faults::ShaderFaults;
use crate::lower::Dispatch;
use crate::resource::Resource;

/// A dispatch with its compiled pipeline and its buffers.
struct BoundDispatch<'a, Pipeline> {
    dispatch: &'a Dispatch,
    pipeline: Arc<Pipeline>,
    buffers: Vec<&'a wgpu::Buffer>,
}

/// The pipelines that have been compiled for one API, by shader.
struct PipelineCache<Pipeline>(Mutex<HashMap<Shader, Arc<Pipeline>>>);

impl<Pipeline> PipelineCache<Pipeline> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    /// Compiles `shader` with `build`, unless the cache has it.
    fn compile(
        &self,
        shader: &Shader,
        faults: &ShaderFaults,
        build: impl Fn(&str) -> Result<Pipeline>,
    ) -> Result<()> {
        if lock(&self.0).contains_key(shader) {
            return Ok(());
        }
        let start = Instant::now();
        let mut source = shader.render().map_err(|error| Error::Device(error.to_string()))?;
        if cfg!(target_arch = "wasm32") && shader.file().ends_with("_coop") {
            source = weftline_shaders::to_subgroup_matrices(&source);
        }
        let pipeline = Arc::new(build(&faults.apply(source))?);
        tracing::debug!(kernel = shader.file(), elapsed = ?start.elapsed(), "compiled a pipeline");
        lock(&self.0).insert(shader.clone(), pipeline);
        Ok(())
    }

    /// The shaders of `dispatches` that have not been compiled.
    fn missing<'a>(&self, dispatches: &'a [Dispatch]) -> HashSet<&'a Shader> {
        let cache = lock(&self.0);
        dispatches
            .iter()
            .map(|dispatch| &dispatch.shader)
            .filter(|shader| !cache.contains_key(shader))
            .collect()
    }

    /// Pairs each dispatch with its pipeline, which must have been compiled, and with its buffers.
    fn bind<'a>(
        &self,
        dispatches: &'a [Dispatch],
        buffer: &impl Fn(Resource) -> &'a wgpu::Buffer,
    ) -> Vec<BoundDispatch<'a, Pipeline>> {
        let cache = lock(&self.0);
        let bind = |dispatch: &'a Dispatch| BoundDispatch {
            dispatch,
            pipeline: cache[&dispatch.shader].clone(),
            buffers: dispatch.resources.iter().map(|&resource| buffer(resource)).collect(),
        };
        dispatches.iter().map(bind).collect()
    }
}

/// The compiled pipelines of one device.
pub struct Pipelines {
    device: Device,
    faults: ShaderFaults,
    portable: PipelineCache<portable::Pipeline>,
    #[cfg(replay)]
    replay: Option<Replay>,
}

/// The raw Vulkan device that recordings are replayed on, and its pipelines.
#[cfg(replay)]
struct Replay {
    vulkan: Arc<vulkan::Vulkan>,
    pipelines: PipelineCache<vulkan::Pipeline>,
}

#[cfg(replay)]
impl Replay {
    /// Returns `None` if the device does not support replay.
    fn new(device: &Device, options: &GpuOptions) -> Option<Self> {
        let vulkan = vulkan::Vulkan::new(device, options.kernel_cache.as_deref())?;
        Some(Self { vulkan: Arc::new(vulkan), pipelines: PipelineCache::new() })
    }
}

/// Some workgroups of one dispatch of a recording.
#[cfg_attr(not(replay), allow(dead_code, reason = "only Vulkan can run a part of a grid"))]
pub struct Launch {
    /// The index of the dispatch in its list.
    pub index: usize,
    /// The first workgroup along each axis.
    pub first: [u32; 3],
    /// The number of workgroups along each axis.
    pub grid: [u32; 3],
}

/// A list of dispatches, ready to run.
pub enum Recording {
    Portable(portable::Recording),
    #[cfg(replay)]
    Vulkan(vulkan::Recording),
}

impl Pipelines {
    /// With `replay`, recordings are replayed through Vulkan if the device supports that, and their pipelines are
    /// kept in the kernel cache between runs.
    #[cfg_attr(not(replay), expect(unused_variables))]
    pub fn new(device: &Device, replay: bool, options: &GpuOptions) -> Self {
        Self {
            device: device.clone(),
            faults: options.shader_faults.clone(),
            portable: PipelineCache::new(),
            #[cfg(replay)]
            replay: if replay { Replay::new(device, options) } else { None },
        }
    }

    /// A buffer that stays mapped, if the device has the memory for one. Only replayed steps end with the barrier
    /// that lets the host read it.
    #[cfg(replay)]
    pub fn mapped_buffer(&self, bytes: u64) -> Option<MappedBuffer> {
        self.replay.as_ref().and_then(|_| MappedBuffer::new(&self.device, bytes))
    }

    /// Whether recordings are replayed through Vulkan.
    pub fn replays(&self) -> bool {
        #[cfg(replay)]
        return self.replay.is_some();
        #[cfg(not(replay))]
        false
    }

    /// Records `dispatches`, binding the buffer that `buffer` returns for each resource.
    pub fn record<'a>(
        &self,
        dispatches: &'a [Dispatch],
        buffer: impl Fn(Resource) -> &'a wgpu::Buffer,
    ) -> Result<Recording> {
        #[cfg(replay)]
        if let Some(Replay { vulkan, pipelines: cache }) = &self.replay {
            self.compile_all(cache.missing(dispatches))?;
            return vulkan::Recording::new(vulkan, &cache.bind(dispatches, &buffer)).map(Recording::Vulkan);
        }
        self.compile_all(self.portable.missing(dispatches))?;
        portable::Recording::new(&self.device, &self.portable.bind(dispatches, &buffer))
            .map(Recording::Portable)
    }

    /// Compiles `shaders`, in parallel where there are threads.
    fn compile_all(&self, shaders: HashSet<&Shader>) -> Result<()> {
        if shaders.is_empty() {
            return Ok(());
        }
        #[cfg(not(target_arch = "wasm32"))]
        {
            use rayon::prelude::*;
            shaders.into_par_iter().try_for_each(|shader| self.compile(shader))?;
        }
        #[cfg(target_arch = "wasm32")]
        shaders.into_iter().try_for_each(|shader| self.compile(shader))?;
        self.save();
        Ok(())
    }

    /// Compiles `shader` for the API that recordings use, unless that has been done.
    pub fn compile(&self, shader: &Shader) -> Result<()> {
        #[cfg(replay)]
        if let Some(Replay { vulkan, pipelines: cache }) = &self.replay {
            let build = |source: &str| vulkan::Pipeline::new(vulkan, shader, source);
            return cache.compile(shader, &self.faults, build);
        }
        let build = |source: &str| portable::Pipeline::new(&self.device, shader, source);
        self.portable.compile(shader, &self.faults, build)
    }

    /// Writes the compiled pipelines to the kernel cache, if there is one.
    pub fn save(&self) {
        #[cfg(replay)]
        if let Some(replay) = &self.replay {
            replay.vulkan.save();
        }
    }
}

impl Recording {
    /// Encodes `decode_steps` runs of the list. Only recordings of the same device may share `encoder`.
    pub fn encode(&self, encoder: &mut wgpu::CommandEncoder, decode_steps: u32) {
        match self {
            Self::Portable(recording) => recording.encode(encoder, decode_steps),
            #[cfg(replay)]
            Self::Vulkan(recording) => recording.encode(encoder, decode_steps),
        }
    }

    /// Encodes parts of the list, and then `receipt` in the same compute pass. Replay takes no receipt.
    pub fn encode_launches(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        launches: &[Launch],
        receipt: Option<&Self>,
    ) {
        match self {
            Self::Portable(recording) => {
                let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
                for launch in launches {
                    recording.encode_one(&mut pass, launch.index);
                }
                if let Some(Self::Portable(receipt)) = receipt {
                    receipt.encode_one(&mut pass, 0);
                }
            }
            #[cfg(replay)]
            Self::Vulkan(recording) => recording.encode_launches(encoder, launches),
        }
    }

    /// The axis along which a [`Launch`] may take a part of the grid of dispatch `index`, if there is one.
    #[cfg_attr(not(replay), expect(unused_variables))]
    pub fn divisible_axis(&self, index: usize) -> Option<usize> {
        match self {
            Self::Portable(_) => None,
            #[cfg(replay)]
            Self::Vulkan(recording) => recording.divisible_axis(index),
        }
    }
}
