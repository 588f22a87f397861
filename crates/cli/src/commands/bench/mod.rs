mod profile;
mod workload;

use std::ffi::OsString;
use std::num::NonZero;
use std::time::Instant;

use anyhow::{Result, bail};
use futures_lite::future::block_on;
use serde_json::json;
use weftline::{BackendKind, Model};

use self::profile::Profile;
use self::workload::{Sizes, Workload};
use super::Usage;
use crate::load::{self, LoadFlags};
use crate::output;
use crate::progress::Bar;

/// Measure prefill and decode speed
#[derive(clap::Args)]
#[command(after_help = "\
Speeds are medians after a warm-up. Prefill reads fresh random tokens. Decode is real generation at
temperature 0.7, top-k 40 and top-p 0.9, with end tokens ignored.

Examples:
  weftline bench model.gguf
  weftline bench model.gguf -p 0 -d 16384 -r 3 --json
  weftline bench model.gguf -p 0 -n 64 --parallel 32
  weftline bench model.gguf --backend gpu --profile
  weftline bench --bandwidth")]
pub struct Bench {
    /// A GGUF file, a Hugging Face folder, a URL, or [hf.co/]owner/repo[:QUANT]
    #[arg(required_unless_present = "bandwidth")]
    model: Option<OsString>,
    /// Never touch the network
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    sizes: Sizes,
    /// Timed runs of each part
    #[arg(short, long, value_name = "N", default_value = "7")]
    repetitions: NonZero<u32>,
    /// Measure only how fast the device reads its memory
    #[arg(long, conflicts_with = "profile")]
    bandwidth: bool,
    /// Time each GPU kernel, and show it beside its floor; this slows the run
    #[arg(long)]
    profile: bool,
    /// The device's peak, for the FLOP floor [default: the best that any kernel reached]
    #[arg(long, value_name = "TFLOPS", requires = "profile")]
    peak_tflops: Option<NonZero<u32>>,
    /// Print {"device", "prefill_tps", "decode_tps", ...}, or {"device", "bandwidth_gbps"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

/// The timed runs of prefill or of decode.
#[derive(Default)]
struct Part {
    /// Tokens per second, in the order of the runs.
    samples: Vec<f64>,
    timings: Vec<weftline::Timing>,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let Some(name) = self.model.as_deref().filter(|_| !self.bandwidth) else { return self.bandwidth() };
        if self.sizes.prompt == 0 && self.sizes.generate == 0 {
            bail!(Usage("-p 0 and -n 0 leave nothing to measure; raise one of them".into()));
        }
        let context = self.sizes.context();
        if let Some(given) = self.load.ctx_size.filter(|given| given.get() < context) {
            bail!(Usage(format!("this run needs a context of {context} tokens, not {given}; leave out -c")));
        }
        let mut builder = load::builder(self.offline).context(context).profile(self.profile);
        if self.sizes.parallel.get() > 32 {
            builder = builder.parallel(self.sizes.parallel.get());
        }
        let began = Instant::now();
        let model = load::open(self.load.apply(builder)?, name)?;
        let load_seconds = began.elapsed().as_secs_f64();
        if self.profile && model.device().backend != Some(BackendKind::Gpu) {
            bail!("--profile times GPU kernels, and this model is not on a GPU; use --backend gpu");
        }

        let workload = Workload::new(&model, self.sizes)?;
        let (mut prefill, mut decode) = (Part::default(), Part::default());
        if self.sizes.prompt > 0 {
            prefill = self.measure(&model, "prefill", || workload.prefill())?;
        }
        if self.sizes.generate > 0 {
            let prompts = workload.decode_prompts()?;
            decode = self.measure(&model, "decode", || workload.decode(&prompts))?;
        }
        let (device, memory) = (model.device().name.clone(), model.stats().device_bytes);
        drop(workload);
        drop(model);
        let profile = self.profile.then(|| self.profile(&prefill, &decode)).transpose()?;

        if self.json {
            let mut result = json!({
                "device": device,
                "prefill_tps": prefill.median(),
                "decode_tps": decode.median(),
                "prefill_samples": prefill.samples,
                "decode_samples": decode.samples,
                "memory_bytes": memory,
                "load_seconds": load_seconds,
            });
            if let Some(profile) = profile {
                result["profile"] = json!(profile);
            }
            return output::json(&result);
        }
        let speeds =
            [("prefill", &prefill), ("decode", &decode)].map(|(label, part)| Some((label, part.describe()?)));
        let costs = [("memory", output::size(memory)), ("load", format!("{load_seconds:.2} s"))];
        let rows = speeds.into_iter().flatten().chain(costs);
        output::table(rows.map(|(label, value)| [label.into(), value]))?;
        profile.map_or(Ok(()), |profile| profile.print())
    }

    fn measure(
        &self,
        model: &Model,
        label: &'static str,
        mut run: impl FnMut() -> Result<f64>,
    ) -> Result<Part> {
        let (mut bar, runs) = (Bar::default(), self.repetitions.get() as usize);
        bar.count(label, 0, runs);
        // The warm-up compiles shaders and grows the cache.
        run()?;
        model.take_timings();
        let timed = |done| {
            bar.count(label, done, runs);
            run()
        };
        Ok(Part { samples: (0..runs).map(timed).collect::<Result<_>>()?, timings: model.take_timings() })
    }

    fn profile(&self, prefill: &Part, decode: &Part) -> Result<Profile> {
        if prefill.timings.is_empty() && decode.timings.is_empty() {
            bail!("this GPU gave no timings, which need timestamp queries; leave out --profile");
        }
        let (_, bandwidth) = block_on(self.load.apply(Model::builder())?.measure_bandwidth())?;
        let runs = f64::from(self.repetitions.get());
        let steps = runs * f64::from(self.sizes.generate);
        let peak = self.peak_tflops.map(|peak| f64::from(peak.get()));
        Ok(Profile::new((&prefill.timings, runs), (&decode.timings, steps), bandwidth, peak))
    }

    fn bandwidth(&self) -> Result<()> {
        let (device, bandwidth) = block_on(self.load.apply(Model::builder())?.measure_bandwidth())?;
        output::note(format_args!("device: {device}"));
        if self.json {
            return output::json(&json!({"device": device.name, "bandwidth_gbps": bandwidth}));
        }
        output::line(format_args!("{bandwidth:.1} GB/s"))
    }
}

impl Part {
    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.samples.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    /// `None` for a part that was skipped.
    fn median(&self) -> Option<f64> {
        let sorted = self.sorted();
        Some(sorted.get(sorted.len() / 2)?.midpoint(sorted[(sorted.len() - 1) / 2]))
    }

    fn describe(&self) -> Option<String> {
        let sorted = self.sorted();
        Some(format!("{:.1} tokens/s (from {:.1} to {:.1})", self.median()?, sorted.first()?, sorted.last()?))
    }
}

#[cfg(test)]
mod tests {
    use super::Part;

    #[test]
    fn the_median_is_the_middle_sample_or_between_the_two() {
        let median = |samples: &[f64]| Part { samples: samples.into(), ..Part::default() }.median();
        assert_eq!(median(&[9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(&[9.0, 1.0, 2.0, 3.0]), Some(2.5));
        assert_eq!(median(&[]), None);
    }
}
