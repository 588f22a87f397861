use weftline_backend_cpu::{Cpu, CpuOptions};
use weftline_kernels::Backend;

/// A backend, and its name in benchmark ids.
pub type Device = (&'static str, Box<dyn Backend>);

/// The CPU, and a hardware GPU if there is one.
pub fn all() -> Vec<Device> {
    let cpu = Cpu::new(CpuOptions::default()).expect("the default options suit any processor");
    let devices: Vec<Device> = vec![("cpu", Box::new(cpu))];
    devices.iter().for_each(|(name, backend)| eprintln!("{name}: {}", backend.device().name));
    devices
}
