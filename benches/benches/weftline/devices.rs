use futures_lite::future::block_on;
use weftline_backend_cpu::{Cpu, CpuOptions};
use weftline_backend_wgpu::{Gpu, GpuOptions};
use weftline_kernels::Backend;

/// A backend, and its name in benchmark ids.
pub type Device = (&'static str, Box<dyn Backend>);

/// The CPU, and a hardware GPU if there is one.
pub fn all() -> Vec<Device> {
    let cpu = Cpu::new(CpuOptions::default()).expect("the default options suit any processor");
    let mut devices: Vec<Device> = vec![("cpu", Box::new(cpu))];
    match block_on(Gpu::open(GpuOptions::default().allow_software(false))) {
        Ok(gpu) => devices.push(("gpu", Box::new(gpu))),
        Err(error) => eprintln!("gpu: left out: {error}"),
    }
    devices.iter().for_each(|(name, backend)| eprintln!("{name}: {}", backend.device().name));
    devices
}
