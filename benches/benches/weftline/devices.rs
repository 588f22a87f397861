//! The backends to benchmark.

use futures_lite::future::block_on;
use weftline_backend_cpu::{Cpu, CpuOptions};
use weftline_backend_wgpu::{Gpu, GpuOptions};
use weftline_kernels::Backend;

/// A backend, and its name in benchmark ids.
pub struct Device {
    pub name: &'static str,
    pub backend: Box<dyn Backend>,
}

/// The CPU, and a hardware GPU if there is one.
pub fn all() -> Vec<Device> {
    let cpu = Cpu::new(CpuOptions::default()).expect("the default options suit any processor");
    let mut devices = vec![Device { name: "cpu", backend: Box::new(cpu) }];
    match block_on(Gpu::open(GpuOptions::default().allow_software(false))) {
        Ok(gpu) => devices.push(Device { name: "gpu", backend: Box::new(gpu) }),
        Err(error) => eprintln!("gpu: left out: {error}"),
    }
    for Device { name, backend } in &devices {
        eprintln!("{name}: {}", backend.device().name);
    }
    devices
}
