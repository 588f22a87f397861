mod part;
mod profile;
mod workload;

use std::ffi::{OsStr, OsString};
use std::num::NonZero;
use std::time::Instant;

use anyhow::{Result, bail};
use futures_lite::future::block_on;
use serde_json::{Value, json};
use weftline::{BackendKind, Builder, Model};

use self::part::Part;
use self::profile::Profile;
use self::workload::{Sizes, Workload};
use super::Usage;
use crate::load::{self, DraftFlags, LoadFlags};
use crate::output;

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
  weftline bench model.gguf -p 0 --draft draft.gguf --speculate on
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
    draft: DraftFlags,
    #[command(flatten)]
    load: LoadFlags,
}

/// What a run found.
struct Findings {
    device: String,
    memory_bytes: u64,
    load_seconds: f64,
    prefill: Part,
    decode: Part,
    /// With a draft, decoding without it.
    plain: Option<Part>,
    profile: Option<Profile>,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let Some(name) = self.model.as_deref().filter(|_| !self.bandwidth) else { return self.bandwidth() };
        if self.sizes.prompt == 0 && self.sizes.generate == 0 {
            bail!(Usage("-p 0 and -n 0 leave nothing to measure; raise one of them".into()));
        }
        let mut found = self.measure(name, self.draft.apply(self.builder()?)?, self.sizes)?;
        if self.draft.is_given() && self.sizes.generate > 0 {
            // A second load, since a draft can add to every step of the model that it is loaded with.
            found.plain = Some(self.measure(name, self.builder()?, self.sizes.without_prefill())?.decode);
        }
        found.profile = self.profile.then(|| self.profile(&found)).transpose()?;
        if self.json { output::json(&found.as_json()) } else { found.print() }
    }

    fn builder(&self) -> Result<Builder> {
        let context = self.sizes.context();
        let parallel = self.sizes.parallel.get();
        if let Some(given) = self.load.ctx_size.filter(|given| given.get() < context && !self.load.endless) {
            bail!(Usage(format!("this run needs a context of {context} tokens, not {given}; leave out -c")));
        }
        let builder = load::builder(self.offline).time_kernels(self.profile).parallel(parallel.max(32));
        Ok(self.load.apply(if self.load.endless { builder } else { builder.context(context) })?)
    }

    fn measure(&self, name: &OsStr, builder: Builder, sizes: Sizes) -> Result<Findings> {
        let began = Instant::now();
        let model = load::open(builder, name)?;
        let load_seconds = began.elapsed().as_secs_f64();
        if self.profile && model.device().backend != Some(BackendKind::Gpu) {
            bail!("--profile times GPU kernels, and this model is not on a GPU; use --backend gpu");
        }

        let workload = Workload::new(&model, sizes)?;
        let runs = self.repetitions.get() as usize;
        let mut prefill = Part::default();
        let mut decode = Part::default();
        if sizes.prompt > 0 {
            prefill = Part::measure(&model, "prefill", runs, || workload.prefill())?;
        }
        if sizes.generate > 0 {
            let prompts = workload.decode_prompts()?;
            decode = Part::measure(&model, "decode", runs, || workload.decode(&prompts))?;
        }
        let device = model.device().name.clone();
        let memory_bytes = model.stats().device_bytes;
        Ok(Findings { device, memory_bytes, load_seconds, prefill, decode, plain: None, profile: None })
    }

    fn profile(&self, Findings { prefill, decode, .. }: &Findings) -> Result<Profile> {
        if prefill.timings.is_empty() && decode.timings.is_empty() {
            bail!("this GPU gave no timings, which need timestamp queries; leave out --profile");
        }
        let (_, bandwidth) = block_on(self.load.apply(Model::builder())?.measure_bandwidth())?;
        let runs = f64::from(self.repetitions.get());
        let (unit, count) = match decode.speculation().rounds {
            0 => ("step", runs * f64::from(self.sizes.generate)),
            rounds => ("round", rounds as f64),
        };
        let peak = self.peak_tflops.map(|peak| f64::from(peak.get()));
        Ok(Profile::new((&prefill.timings, runs), (&decode.timings, count), unit, bandwidth, peak))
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

impl Findings {
    fn as_json(&self) -> Value {
        let mut result = json!({
            "device": self.device,
            "prefill_tps": self.prefill.speed(),
            "decode_tps": self.decode.speed(),
            "prefill_samples": self.prefill.speeds(),
            "decode_samples": self.decode.speeds(),
            "memory_bytes": self.memory_bytes,
            "load_seconds": self.load_seconds,
        });
        if let Some(plain) = &self.plain {
            result["round_ms"] = json!(self.decode.round_ms());
            result["tokens_per_round"] = json!(self.decode.tokens_per_round());
            result["step_ms"] = json!(plain.step_ms());
            result["speculation"] = json!(self.decode.speculation());
        }
        if let Some(profile) = &self.profile {
            result["profile"] = json!(profile);
        }
        result
    }

    fn print(&self) -> Result<()> {
        let round = self.decode.round_ms().zip(self.decode.tokens_per_round());
        let rows = [
            ("prefill", self.prefill.describe()),
            ("decode", self.decode.describe()),
            ("round", round.map(|(ms, tokens)| format!("{ms:.3} ms for {tokens:.2} tokens"))),
            ("plain step", self.plain.as_ref().and_then(Part::step_ms).map(|ms| format!("{ms:.3} ms"))),
            ("memory", Some(output::size(self.memory_bytes))),
            ("load", Some(format!("{:.2} s", self.load_seconds))),
        ];
        output::table(rows.into_iter().filter_map(|(label, value)| Some([label.into(), value?])))?;
        self.profile.iter().try_for_each(Profile::print)
    }
}
