//! Weftline's WGSL kernels and their specialisation.
