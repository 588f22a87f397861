//! The fast backend: repacked weights, fused kernels, SIMD and threads.

mod arena;
mod executor;
mod fusion;
mod isa;
mod kernels;
mod layout;
mod ops;
mod pool;
mod schedule;
mod simd;
#[cfg(test)]
mod tests;
mod weights;

pub use isa::Isa;

use std::sync::Arc;

use weftline_kernels::{Backend, Capacity, Device, Error, Precision, Program, Result, Runner};

use crate::host::{HostRunner, system};
use executor::{CpuExecutor, Settings};
use isa::WithSimd;
use kernels::bandwidth::Bandwidth;
use pool::Team;
use simd::Simd;

const MAX_THREADS: usize = 1024;

/// How to set up a [`Cpu`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CpuOptions {
    threads: Option<usize>,
    isa: Option<Isa>,
    guard_bytes: bool,
}

impl CpuOptions {
    /// The threads that compute, the caller's included. By default there is one for each physical core that the
    /// process may run on, within its quota. WebAssembly always has one.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Forces an instruction set. By default it is the one that the environment variable `WEFTLINE_ISA`
    /// names, or else the fastest.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa: Some(isa), ..self }
    }

    /// For finding faults: fills each value with NaN before it is computed, and fails a step that writes past one.
    pub fn guard_bytes(self, guard_bytes: bool) -> Self {
        Self { guard_bytes, ..self }
    }
}

/// The fast CPU backend. Runners that it or its clones compile share threads while they take turns.
#[derive(Clone, Debug)]
pub struct Cpu {
    device: Device,
    isa: Isa,
    threads: usize,
    guard_bytes: bool,
    team: Team,
}

impl Cpu {
    /// Fails if the processor lacks the instruction set that is asked for, or the thread count is absurd.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let isa = match (options.isa, std::env::var("WEFTLINE_ISA")) {
            (Some(isa), _) => isa,
            (None, Ok(name)) if !name.is_empty() => {
                name.parse().map_err(|error| Error::Unsupported(format!("WEFTLINE_ISA: {error}")))?
            }
            _ => Isa::available()[0],
        };
        isa.with(())?;
        let threads = options.threads.unwrap_or_else(|| system::cores().min(MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Unsupported(format!(
                "cannot use {threads} threads; choose 1 to {MAX_THREADS}"
            )));
        }
        let threads = if cfg!(target_arch = "wasm32") { 1 } else { threads };
        let plural = if threads == 1 { "" } else { "s" };
        let mut device = Device::new(format!("CPU ({isa}, {threads} thread{plural})"));
        device.memory = system::available_memory();
        Ok(Self { device, isa, threads, guard_bytes: options.guard_bytes, team: Team::default() })
    }

    /// How fast its threads read 512 MiB of memory, in GB/s: the best of five passes. It fails if that much
    /// memory is not free.
    pub fn measure_bandwidth(&self) -> Result<f64> {
        self.isa.with(Bandwidth(self.threads))?
    }
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn compile(
        &self,
        program: Arc<Program>,
        capacity: Capacity,
        precision: Precision,
    ) -> Result<Box<dyn Runner>> {
        let settings = Settings { capacity, precision, threads: self.threads, guard_bytes: self.guard_bytes };
        self.isa.with(Compile(program, settings, &self.team))?
    }
}

struct Compile<'a>(Arc<Program>, Settings, &'a Team);

impl WithSimd for Compile<'_> {
    type Output = Result<Box<dyn Runner>>;

    fn call<S: Simd>(self, s: S) -> Self::Output {
        let Self(program, settings, team) = self;
        HostRunner::compile(program, settings.capacity, settings.precision, |program| {
            CpuExecutor::new(s, program, settings, team)
        })
    }
}
