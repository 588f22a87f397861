//! Weftline's CPU backends: a scalar reference and a SIMD engine.
