//! Opens a GPU, and implements the backend interface for it.

use std::sync::Arc;

use weftline_kernels::{Backend, Capacity, Error, Precision, Program, Result, Runner};

use crate::buffers::max_buffer_bytes;
use crate::capabilities::Capabilities;
use crate::context::Context;
use crate::device::Device;
use crate::record::Pipelines;
use crate::rules::Rules;
use crate::runner::GpuRunner;
use crate::{Adapter, AdapterKind, Features, GpuOptions, Timing, adapter, bandwidth};

/// An open GPU. Clones share the device and its compiled kernels.
#[derive(Clone)]
pub struct Gpu {
    context: Arc<Context>,
    adapter: Adapter,
    description: weftline_kernels::Device,
    rules: Rules,
}

impl Gpu {
    /// Chooses an adapter and opens it.
    pub async fn open(options: GpuOptions) -> Result<Self> {
        let instance = adapter::instance();
        let (description, adapter) = adapter::choose(&instance, &options).await?;
        if options.timings && !adapter.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Unsupported(format!("{} cannot time its kernels", description.name)));
        }
        let mut required_features = wgpu::Features::empty();
        required_features.set(wgpu::Features::TIMESTAMP_QUERY, options.timings);
        if options.features == Features::Native && adapter.features().contains(Capabilities::COOPERATIVE) {
            required_features |= Capabilities::COOPERATIVE;
        }
        let minimal = options.features == Features::Minimal;
        if !minimal {
            required_features |= adapter.features() & Capabilities::STANDARD;
        }
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("weftline"),
            required_features,
            required_limits: if minimal { wgpu::Limits::default() } else { adapter.limits() },
            // SAFETY: the only experimental feature is cooperative matrices. Only this crate's kernels use them, in
            // shapes that the adapter lists.
            #[allow(unsafe_code, reason = "device setup")]
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let failed = |error| Error::Unsupported(format!("cannot open {}: {error}", description.name));
        let replay = options.features == Features::Native && !options.timings;
        #[cfg(replay)]
        let opened = if replay { crate::record::open_device(&adapter, &descriptor) } else { None };
        #[cfg(not(replay))]
        let opened = None;
        let (device, queue) = match opened {
            Some(opened) => opened,
            None => adapter.request_device(&descriptor).await.map_err(failed)?,
        };

        let device = Device::new(device, queue);
        device.watch_for_loss();
        let packed_dot = instance
            .wgsl_language_features()
            .contains(wgpu::WgslLanguageFeatures::Packed4x8IntegerDotProduct);
        Ok(Self::new(&adapter, description, device, options, packed_dot, replay))
    }

    /// Runs on a device that the application already has, within that device's features and limits.
    pub fn from_wgpu(adapter: &wgpu::Adapter, device: wgpu::Device, queue: wgpu::Queue) -> Self {
        // Natively, naga always supports the packed dot product. In a browser only the `wgpu::Instance` could tell,
        // and the caller does not pass one.
        let packed_dot = cfg!(not(target_arch = "wasm32"));
        let description = Adapter::describe(0, adapter);
        let device = Device::new(device, queue);
        Self::new(adapter, description, device, GpuOptions::default(), packed_dot, false)
    }

    fn new(
        raw: &wgpu::Adapter,
        adapter: Adapter,
        device: Device,
        options: GpuOptions,
        packed_dot: bool,
        replay: bool,
    ) -> Self {
        let capabilities = Capabilities::of(raw, &device.raw, packed_dot, &options);
        let mut description = weftline_kernels::Device::new(format!("{} ({})", adapter.name, adapter.api));
        description.memory = adapter.memory;
        // Some temporaries are padded to a multiple of a power of two. A limit that is itself a power of two still
        // holds after that padding.
        description.max_value_bytes = Some(1 << max_buffer_bytes(&capabilities, &options).ilog2());
        description.overlaps = true;
        // A submission must finish well within a desktop's GPU watchdog timeout, and a cancellation waits for it.
        let (prefill_tokens, decode_steps) = match adapter.kind {
            AdapterKind::Discrete => (512, 4),
            AdapterKind::Integrated | AdapterKind::Other => (256, 2),
            AdapterKind::Software => (64, 2),
        };
        description.prefill_tokens = prefill_tokens;
        description.decode_steps = decode_steps;
        let mut rules = Rules::for_device(&capabilities);
        if options.features == Features::Native && cfg!(not(target_arch = "wasm32")) {
            rules.put_subgroups_last();
        }
        tracing::info!(
            adapter = %adapter.name,
            api = %adapter.api,
            kind = ?adapter.kind,
            driver = %adapter.driver,
            free_bytes = adapter.memory,
            features = ?options.features,
            ?capabilities,
            "opened a GPU"
        );
        let pipelines = Pipelines::new(&device, replay, &options);
        let context =
            Arc::new(Context { device, capabilities, options, pipelines, timings: Default::default() });
        Self { context, adapter, description, rules }
    }

    /// The adapter that was opened.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// The names of the kernel rules that this device can run, in order of preference. The names are for people to
    /// read, and may change.
    pub fn rules(&self) -> Vec<&'static str> {
        self.rules.names()
    }

    /// For tests: returns the same device, but choosing `rule` wherever the rule can apply.
    #[doc(hidden)]
    pub fn preferring(&self, rule: &str) -> Result<Self> {
        Ok(Self { rules: self.rules.preferring(rule)?, ..self.clone() })
    }

    /// Measures how fast a kernel reads memory, in GB/s.
    pub async fn measure_bandwidth(&self) -> Result<f64> {
        bandwidth::measure(&self.context).await
    }

    /// Returns the time spent in each kernel since the last call, longest first. Needs [`GpuOptions::timings`].
    pub fn take_timings(&self) -> Vec<Timing> {
        self.context.timings.take()
    }

    /// For tests: makes the `nth` buffer allocation from now run out of memory, counting from 1. With 0, none
    /// fails. With `late`, an allocation reports its failure only when its work is awaited, as in a browser.
    #[doc(hidden)]
    pub fn fail_allocation(&self, nth: u32, late: bool) {
        self.context.device.faults.arm(nth, late);
    }

    /// For tests: destroys the device. Every later call on the device fails with [`Error::DeviceLost`].
    #[doc(hidden)]
    pub fn destroy(&self) {
        let device = &self.context.device;
        device.fail(Error::DeviceLost("it was destroyed".into()));
        // Replayed steps use buffers without wgpu's knowledge, so they must finish first.
        let _ = device.wait(None);
        device.raw.destroy();
    }
}

impl Backend for Gpu {
    fn device(&self) -> &weftline_kernels::Device {
        &self.description
    }

    fn compile(
        &self,
        program: Arc<Program>,
        capacity: Capacity,
        precision: Precision,
    ) -> Result<Box<dyn Runner>> {
        Ok(Box::new(GpuRunner::new(self.context.clone(), self.rules.clone(), program, capacity, precision)?))
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Gpu({})", self.description.name)
    }
}
