//! A roofline profile: each GPU kernel's time, beside the floors that memory bandwidth and peak arithmetic
//! speed set.

use anyhow::Result;
use serde::Serialize;
use weftline::Timing;

use crate::output;

#[derive(Serialize)]
pub struct KernelProfile {
    bandwidth_gbps: f64,
    peak_tflops: f64,
    /// The cost of each kernel for one prompt.
    prefill: Vec<KernelCost>,
    /// The cost of each kernel for one `decode_unit`.
    decode: Vec<KernelCost>,
    /// `step`, or `round` with speculative decoding.
    decode_unit: &'static str,
}

#[derive(Serialize)]
struct KernelCost {
    kernel: String,
    calls: f64,
    microseconds: f64,
    bytes: f64,
    flops: f64,
    byte_floor_microseconds: f64,
    flop_floor_microseconds: f64,
}

/// The kernel timings of prefill or of decode.
#[derive(Clone, Copy)]
pub struct PhaseTimings<'a> {
    pub timings: &'a [Timing],
    /// The number of prompts, steps or rounds that the timings cover.
    pub units: f64,
}

impl KernelProfile {
    /// Without a `peak` in TFLOP/s, the best speed that any kernel reached is the peak.
    pub fn new(
        prefill: PhaseTimings,
        decode: PhaseTimings,
        decode_unit: &'static str,
        bandwidth_gbps: f64,
        peak: Option<f64>,
    ) -> Self {
        let timed = prefill.timings.iter().chain(decode.timings).filter(|timing| timing.seconds > 0.0);
        let best =
            timed.map(|timing| timing.flops as f64 / timing.seconds / 1e12).fold(f64::MIN_POSITIVE, f64::max);
        let peak_tflops = peak.unwrap_or(best);
        let kernels = |phase: PhaseTimings| {
            let count = phase.units;
            let kernel = |timing: &Timing| {
                let bytes = timing.bytes as f64 / count;
                let flops = timing.flops as f64 / count;
                KernelCost {
                    kernel: timing.kernel.clone(),
                    calls: timing.calls as f64 / count,
                    microseconds: timing.seconds * 1e6 / count,
                    bytes,
                    flops,
                    byte_floor_microseconds: bytes / bandwidth_gbps / 1e3,
                    flop_floor_microseconds: flops / peak_tflops / 1e6,
                }
            };
            let mut kernels: Vec<_> = phase.timings.iter().map(kernel).collect();
            kernels.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));
            kernels
        };
        Self { bandwidth_gbps, peak_tflops, prefill: kernels(prefill), decode: kernels(decode), decode_unit }
    }

    pub fn print(&self) -> Result<()> {
        let unit = format!("one decode {}", self.decode_unit);
        for (title, kernels) in [("one prompt", &self.prefill), (&unit, &self.decode)] {
            if !kernels.is_empty() {
                output::line("")?;
                print_phase(title, kernels)?;
            }
        }
        output::line(format_args!(
            "\nFloors are at {:.1} GB/s and {:.3} TFLOP/s.",
            self.bandwidth_gbps, self.peak_tflops
        ))
    }
}

fn print_phase(title: &str, kernels: &[KernelCost]) -> Result<()> {
    let sum = |field: fn(&KernelCost) -> f64| kernels.iter().map(field).sum();
    let total = KernelCost {
        kernel: "total".into(),
        calls: sum(|kernel| kernel.calls),
        microseconds: sum(|kernel| kernel.microseconds),
        bytes: sum(|kernel| kernel.bytes),
        flops: sum(|kernel| kernel.flops),
        byte_floor_microseconds: sum(|kernel| kernel.byte_floor_microseconds),
        flop_floor_microseconds: sum(|kernel| kernel.flop_floor_microseconds),
    };
    let head = ["calls", "µs", "share", "µs/call", "byte floor", "FLOP floor", "GB/s", "TFLOP/s"];
    let cells = |kernel: &KernelCost| {
        let time = kernel.microseconds;
        [
            format!("{:.1}", kernel.calls),
            format!("{time:.1}"),
            format!("{:.1}%", 100.0 * time / total.microseconds),
            format!("{:.1}", time / kernel.calls),
            format!("{:.1}", kernel.byte_floor_microseconds),
            format!("{:.1}", kernel.flop_floor_microseconds),
            format!("{:.1}", kernel.bytes / time / 1e3),
            format!("{:.2}", kernel.flops / time / 1e6),
        ]
    };
    let row =
        |name: &str, cells: [String; 8]| [name.into(), cells.map(|cell| format!("{cell:>11}")).concat()];
    let rows = kernels.iter().chain([&total]).map(|kernel| row(&kernel.kernel, cells(kernel)));
    output::table([row(title, head.map(String::from))].into_iter().chain(rows))
}
