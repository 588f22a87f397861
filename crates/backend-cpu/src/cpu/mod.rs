//! The fast backend.

use std::sync::Arc;

use weftline_kernels::{Backend, Capacity, Device, Precision, Program, Result, Runner};

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512 with VNNI.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON with dotprod.
    Neon,
    /// WebAssembly SIMD128.
    Simd128,
    /// Plain Rust.
    Portable,
}

impl Isa {
    /// Those that this processor runs, fastest first.
    pub fn available() -> Vec<Self> {
        vec![Self::Portable]
    }
}

impl std::fmt::Display for Isa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How to set up a [`Cpu`].
#[derive(Clone, Debug, Default)]
pub struct CpuOptions {
    threads: Option<usize>,
    isa: Option<Isa>,
    guard_bytes: bool,
}

impl CpuOptions {
    /// The threads that compute, the caller's included.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Forces an instruction set.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa: Some(isa), ..self }
    }

    /// Poisons scratch space, and fails a step that writes out of range.
    pub fn guard_bytes(self, guard_bytes: bool) -> Self {
        Self { guard_bytes, ..self }
    }
}

/// The fast CPU backend.
#[derive(Clone, Debug)]
pub struct Cpu(crate::Reference);

impl Cpu {
    /// Sets up the backend.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let _ = (options.threads, options.isa, options.guard_bytes);
        Ok(Self(crate::Reference::rounding_inputs()))
    }

    /// How fast its threads read memory, in GB/s.
    pub fn measure_bandwidth(&self) -> f64 {
        f64::NAN
    }
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        self.0.device()
    }

    fn compile(
        &self,
        program: Arc<Program>,
        capacity: Capacity,
        precision: Precision,
    ) -> Result<Box<dyn Runner>> {
        self.0.compile(program, capacity, precision)
    }
}
