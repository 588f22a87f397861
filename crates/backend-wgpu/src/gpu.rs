//! Opens a GPU, and implements the backend interface for it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use weftline_kernels::{Backend, Capacity, Error, Precision, Program, Result, Runner};

use crate::buffers::max_buffer_bytes;
use crate::capabilities::Capabilities;
use crate::context::Context;
use crate::device::Device;
use crate::rules::Rules;
use crate::runner::GpuRunner;
use crate::{Adapter, AdapterKind, Features, GpuOptions, KernelFeature, Timing, adapter, bandwidth};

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
        let mut required_limits = adapter.limits();
        if minimal {
            required_limits = wgpu::Limits::default().or_worse_values_from(&required_limits);
        }
        if options.smallest_device {
            required_limits.max_compute_invocations_per_workgroup = 128;
        }
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("weftline"),
            required_features,
            required_limits,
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
        #[cfg(target_arch = "wasm32")]
        let adapter = match crate::hardware::web::is_fast_and_discrete(&device.raw) {
            true => Adapter { kind: AdapterKind::Discrete, ..adapter },
            false => adapter,
        };
        let capabilities = Capabilities::of(raw, &device.raw, packed_dot, &options);
        let mut description = weftline_kernels::Device::new(format!("{} ({})", adapter.name, adapter.api));
        description.memory = adapter.memory;
        // Some temporaries are padded to a multiple of a power of two. A limit that is itself a power of two still
        // holds after that padding.
        description.max_value_bytes = Some(1 << max_buffer_bytes(&capabilities, &options).ilog2());
        description.overlaps = true;
        description.gives_log_probs = true;
        // A cancellation waits for the current step, and a browser cannot cut a step into several submissions.
        let (prefill_tokens, decode_steps) = match adapter.kind {
            AdapterKind::Discrete => (512, 4),
            AdapterKind::Integrated | AdapterKind::Other => (256, 2),
            AdapterKind::Software => (64, 2),
        };
        description.prefill_tokens = prefill_tokens;
        description.decode_steps = decode_steps;
        if adapter.kind == AdapterKind::Discrete && capabilities.cooperative.is_some() {
            description.large_prefill_tokens = Some(2048);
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
        let context = Context::new(device, adapter.kind, capabilities, options, replay);
        Self { rules: rules_for(&context), context: Arc::new(context), adapter, description }
    }

    /// Returns the same device with kernels that do not use `features`, or `None` if it uses none of them anyway.
    pub fn without(&self, features: &[KernelFeature]) -> Option<Self> {
        let old = &*self.context;
        let mut capabilities = old.capabilities.clone();
        for feature in features {
            feature.remove_from(&mut capabilities);
        }
        let replay = old.pipelines.replays() && !features.contains(&KernelFeature::Replay);
        if capabilities == old.capabilities && replay == old.pipelines.replays() {
            return None;
        }
        let context = Context::new(old.device.clone(), old.kind, capabilities, old.options.clone(), replay);
        Some(Self { rules: rules_for(&context), context: Arc::new(context), ..self.clone() })
    }

    /// Whether the kernels use an int8 dot product that the driver may only be emulating.
    pub fn may_emulate_int8(&self) -> bool {
        self.context.capabilities.packed_dot && self.context.capabilities.may_emulate_packed_dot
    }

    /// A hash of the adapter, its driver, the features in use and the kernels' source. It can key what a program has
    /// found out about how the kernels behave here.
    pub fn fingerprint(&self) -> u64 {
        let Context { capabilities, options, pipelines, .. } = &*self.context;
        let mut hasher = DefaultHasher::new();
        (&self.adapter.name, &self.adapter.api, &self.adapter.driver).hash(&mut hasher);
        (capabilities, pipelines.replays(), self.rules(), &options.shader_faults).hash(&mut hasher);
        env!("CARGO_PKG_VERSION").hash(&mut hasher);
        weftline_shaders::hash_templates(&mut hasher);
        hasher.finish()
    }

    /// The folder that [`GpuOptions::kernel_cache`] named, if any.
    pub fn kernel_cache(&self) -> Option<&std::path::Path> {
        self.context.options.kernel_cache.as_deref()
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

    /// For tests: the next command buffer of dispatches does not run, and wgpu reports no error, as on Metal.
    #[doc(hidden)]
    pub fn lose_next_commands(&self) {
        self.context.device.faults.lose_next_commands();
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

fn rules_for(context: &Context) -> Rules {
    let mut rules = Rules::for_device(&context.capabilities);
    if context.options.features == Features::Native && cfg!(not(target_arch = "wasm32")) {
        rules.put_subgroups_last();
    }
    rules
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
