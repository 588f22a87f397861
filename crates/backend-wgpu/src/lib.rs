//! Weftline's GPU backend, on wgpu.
