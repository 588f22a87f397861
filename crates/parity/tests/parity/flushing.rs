//! Tests a GPU that flushes f16 subnormals to zero. Most drivers keep subnormals, so the kernels simulate the
//! flushing.

use weftline_backend_wgpu::{Features, Gpu};
use weftline_parity::{Suite, cases};

use crate::gpu::{open, options};
use crate::{named, run_cases, suite};

fn flushing_gpu() -> Gpu {
    open(options(Features::Native).flush_subnormals(true))
}

fn light_suite() -> Suite {
    suite(0, 1).light(true)
}

#[test]
fn subnormal_weights_and_scales_keep_their_values() {
    let mut subnormal = cases();
    subnormal.retain(|case| case.name().starts_with("range/subnormal/"));
    assert!(!subnormal.is_empty());
    run_cases(&flushing_gpu(), &light_suite(), &subnormal);
}

/// A device with an int8 dot product uses `matmul_f16` for quantized weights only when that rule is forced.
#[test]
fn small_quantized_weights_keep_their_values_in_f16_tiles() {
    let gpu = flushing_gpu();
    let rule = if gpu.rules().contains(&"matmul_f16") { "matmul_f16" } else { "matmul" };
    let cases = ["range/subnormal/Q8_0", "range/subnormal/Q4_K"].map(named);
    let kernels = run_cases(&gpu.preferring(rule).unwrap(), &light_suite(), &cases);
    assert!(kernels.iter().any(|line| line.starts_with(rule)), "`{rule}` never ran");
}
