//! A GPU that flushes f16 subnormals to zero. Most drivers keep them, so the kernels simulate the flushing.

use weftline_backend_wgpu::{Features, Gpu};
use weftline_parity::{Suite, cases};

use crate::gpu::{open, options};
use crate::{hold, named, suite};

fn flushing_gpu() -> Gpu {
    open(options(Features::Native).flush_subnormals(true))
}

fn light_suite() -> Suite {
    suite(0, 1).light(true).half_kernels(Gpu::multiplies_in_f16)
}

#[test]
fn subnormal_weights_and_scales_keep_their_values() {
    let mut subnormal = cases();
    subnormal.retain(|case| case.name().starts_with("range/subnormal/"));
    assert!(!subnormal.is_empty());
    hold(&flushing_gpu(), &light_suite(), &subnormal);
}

/// A device with an int8 dot product takes `matmul_f16` for quantized weights only when it is told to.
#[test]
fn small_quantized_weights_keep_their_values_in_f16_tiles() {
    let gpu = flushing_gpu();
    let rule = if gpu.rules().contains(&"matmul_f16") { "matmul_f16" } else { "matmul" };
    let cases = ["range/subnormal/Q8_0", "range/subnormal/Q4_K"].map(named);
    let kernels = hold(&gpu.preferring(rule).unwrap(), &light_suite(), &cases);
    assert!(kernels.iter().any(|line| line.starts_with(rule)), "`{rule}` never ran");
}
