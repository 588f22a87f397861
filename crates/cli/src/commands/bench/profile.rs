//! Each GPU kernel's time, beside the least that its bytes and its arithmetic could take.

use anyhow::Result;
use serde::Serialize;
use weftline::Timing;

use crate::output;

#[derive(Serialize)]
pub struct Profile {
    bandwidth_gbps: f64,
    peak_tflops: f64,
    /// For one prompt.
    prefill: Vec<Kernel>,
    /// For one unit.
    decode: Vec<Kernel>,
    /// `step`, or `round` if there were drafts.
    decode_unit: &'static str,
}

#[derive(Serialize)]
struct Kernel {
    kernel: String,
    calls: f64,
    microseconds: f64,
    bytes: f64,
    flops: f64,
    byte_floor_microseconds: f64,
    flop_floor_microseconds: f64,
}

impl Profile {
    /// Each part is its timings, and the number of prompts or units that they cover.
    pub fn new(
        prefill: (&[Timing], f64),
        decode: (&[Timing], f64),
        decode_unit: &'static str,
        bandwidth_gbps: f64,
        peak: Option<f64>,
    ) -> Self {
        let timed = prefill.0.iter().chain(decode.0).filter(|timing| timing.seconds > 0.0);
        let best =
            timed.map(|timing| timing.flops as f64 / timing.seconds / 1e12).fold(f64::MIN_POSITIVE, f64::max);
        let peak_tflops = peak.unwrap_or(best);
        let kernels = |(timings, count): (&[Timing], f64)| {
            let kernel = |timing: &Timing| {
                let bytes = timing.bytes as f64 / count;
                let flops = timing.flops as f64 / count;
                Kernel {
                    kernel: timing.kernel.clone(),
                    calls: timing.calls as f64 / count,
                    microseconds: timing.seconds * 1e6 / count,
                    bytes,
                    flops,
                    byte_floor_microseconds: bytes / bandwidth_gbps / 1e3,
                    flop_floor_microseconds: flops / peak_tflops / 1e6,
                }
            };
            let mut kernels: Vec<_> = timings.iter().map(kernel).collect();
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
                print_part(title, kernels)?;
            }
        }
        output::line(format_args!(
            "\nFloors are at {:.1} GB/s and {:.3} TFLOP/s.",
            self.bandwidth_gbps, self.peak_tflops
        ))
    }
}

fn print_part(title: &str, kernels: &[Kernel]) -> Result<()> {
    let sum = |field: fn(&Kernel) -> f64| kernels.iter().map(field).sum();
    let total = Kernel {
        kernel: "total".into(),
        calls: sum(|kernel| kernel.calls),
        microseconds: sum(|kernel| kernel.microseconds),
        bytes: sum(|kernel| kernel.bytes),
        flops: sum(|kernel| kernel.flops),
        byte_floor_microseconds: sum(|kernel| kernel.byte_floor_microseconds),
        flop_floor_microseconds: sum(|kernel| kernel.flop_floor_microseconds),
    };
    let head = ["calls", "µs", "share", "µs/call", "byte floor", "FLOP floor", "GB/s", "TFLOP/s"];
    let cells = |kernel: &Kernel| {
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
