//! Compiles shaders, and binds a list of dispatches to buffers so that it can run many times.

mod portable;
#[cfg(replay)]
mod vulkan;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

#[cfg(replay)]
pub use vulkan::{free_memory, open_device};
use weftline_kernels::{Error, MaybeSend, MaybeSync, Result};
use weftline_shaders::Shader;

use crate::GpuOptions;
use crate::device::{Device, lock};
use crate::lower::Dispatch;
use crate::resource::Resource;

/// A dispatch with its compiled shader and its buffers.
struct Bound<'a, Pipeline> {
    dispatch: &'a Dispatch,
    pipeline: Arc<Pipeline>,
    buffers: Vec<&'a wgpu::Buffer>,
}

/// Compiled shaders of one kind.
struct Cache<Pipeline>(Mutex<HashMap<Shader, Arc<Pipeline>>>);

impl<Pipeline: MaybeSend + MaybeSync> Cache<Pipeline> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    /// Compiles the shaders that are new, in parallel where there are threads.
    fn bind<'a>(
        &self,
        dispatches: &'a [Dispatch],
        buffer: &impl Fn(Resource) -> &'a wgpu::Buffer,
        flush_subnormals: bool,
        compile: impl Fn(&Shader, &str) -> Result<Pipeline> + MaybeSend + MaybeSync,
    ) -> Result<Vec<Bound<'a, Pipeline>>> {
        let new: HashSet<_> = {
            let cache = lock(&self.0);
            dispatches
                .iter()
                .map(|dispatch| &dispatch.shader)
                .filter(|shader| !cache.contains_key(shader))
                .collect()
        };
        #[cfg(not(target_arch = "wasm32"))]
        use rayon::prelude::*;
        #[cfg(not(target_arch = "wasm32"))]
        let new = new.into_par_iter();
        #[cfg(target_arch = "wasm32")]
        let new = new.into_iter();
        let compiled = new.map(|shader| {
            let mut source = shader.render().map_err(|error| Error::Device(error.to_string()))?;
            if flush_subnormals {
                source = weftline_shaders::flush_f16_subnormals(&source);
            }
            Ok((shader.clone(), Arc::new(compile(shader, &source)?)))
        });
        let compiled = compiled.collect::<Result<Vec<_>>>()?;

        let mut cache = lock(&self.0);
        cache.extend(compiled);
        let bind = |dispatch: &'a Dispatch| Bound {
            dispatch,
            pipeline: cache[&dispatch.shader].clone(),
            buffers: dispatch.resources.iter().map(|&resource| buffer(resource)).collect(),
        };
        Ok(dispatches.iter().map(bind).collect())
    }
}

/// The compiled shaders of one device.
pub struct Pipelines {
    device: Device,
    /// For tests: whether the shaders simulate a GPU that flushes f16 subnormals.
    flush_subnormals: bool,
    portable: Cache<portable::Pipeline>,
    #[cfg(replay)]
    vulkan: Option<(Arc<vulkan::Vulkan>, Cache<vulkan::Pipeline>)>,
}

/// A list of dispatches, ready to run.
pub enum Recording {
    Portable(portable::Recording),
    #[cfg(replay)]
    Vulkan(vulkan::Recording),
}

impl Pipelines {
    /// They are replayed if `replay` and the device allow, and then kept in the kernel cache between runs.
    #[cfg_attr(not(replay), expect(unused_variables))]
    pub fn new(device: &Device, replay: bool, options: &GpuOptions) -> Self {
        Self {
            device: device.clone(),
            flush_subnormals: options.flush_subnormals,
            portable: Cache::new(),
            #[cfg(replay)]
            vulkan: replay
                .then(|| vulkan::Vulkan::new(device, options.kernel_cache.as_deref()))
                .flatten()
                .map(|vulkan| (Arc::new(vulkan), Cache::new())),
        }
    }

    pub fn record<'a>(
        &self,
        dispatches: &'a [Dispatch],
        buffer: impl Fn(Resource) -> &'a wgpu::Buffer,
    ) -> Result<Recording> {
        #[cfg(replay)]
        if let Some((vulkan, cache)) = &self.vulkan {
            let known = lock(&cache.0).len();
            let bound = cache.bind(dispatches, &buffer, self.flush_subnormals, |shader, source| {
                vulkan::Pipeline::new(vulkan, shader, source)
            })?;
            if lock(&cache.0).len() > known {
                vulkan.save();
            }
            return vulkan::Recording::new(vulkan, &bound).map(Recording::Vulkan);
        }
        let bound = self.portable.bind(dispatches, &buffer, self.flush_subnormals, |shader, source| {
            portable::Pipeline::new(&self.device, shader, source)
        })?;
        portable::Recording::new(&self.device, &bound).map(Recording::Portable)
    }
}

impl Recording {
    /// Runs the list `decode_steps` times. Only recordings of the same device may share `encoder`.
    pub fn encode(&self, encoder: &mut wgpu::CommandEncoder, decode_steps: u32) {
        match self {
            Self::Portable(recording) => recording.encode(encoder, decode_steps),
            #[cfg(replay)]
            Self::Vulkan(recording) => recording.encode(encoder, decode_steps),
        }
    }

    /// Like [`encode`](Self::encode). If `timed`, it returns the buffer that will hold the start and end of every
    /// dispatch.
    pub fn encode_step(
        &self,
        device: &Device,
        encoder: &mut wgpu::CommandEncoder,
        decode_steps: u32,
        timed: bool,
    ) -> Result<Option<wgpu::Buffer>> {
        match self {
            Self::Portable(recording) if timed => {
                recording.encode_timed(device, encoder, decode_steps).map(Some)
            }
            _ => {
                self.encode(encoder, decode_steps);
                Ok(None)
            }
        }
    }
}
