//! `weftline check`: runs the parity tests of the GPU kernels against the reference backend.

mod report;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use futures_lite::future::block_on;
use weftline::GpuFeatures;
use weftline_backend_wgpu::{Gpu, GpuOptions};
use weftline_parity::{Case, Suite};

use self::report::Report;
use super::Usage;
use crate::output;
use crate::progress::Bar;

/// Test this machine's GPU against the reference backend, with no model
#[derive(clap::Args)]
#[command(after_help = "\
It prints a report to paste into an issue, and last a verdict. The exit status is 1 if a case failed.

Examples:
  weftline check
  weftline check --device 1 --full
  weftline check --gpu-features minimal --only attention")]
pub struct Check {
    /// Which GPU, as `weftline devices` lists them [default: the best, even one in software]
    #[arg(long, value_name = "NAME_OR_INDEX")]
    device: Option<String>,
    /// Which optional GPU features the kernels may use
    #[arg(long, value_enum, value_name = "SET", default_value_t = GpuFeatures::Native)]
    gpu_features: GpuFeatures,
    /// Run every case, over more shapes; it takes minutes
    #[arg(long)]
    full: bool,
    /// Run only the cases whose names begin with this
    #[arg(long, value_name = "NAME")]
    only: Option<String>,
    /// The seed of the random shapes and values
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print {"passed", "version", "system", "adapter", "cases", ...}
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let cases = self.cases()?;
        let gpu = self.open()?;
        output::note(format_args!("device: {}", gpu.adapter().name));
        let suite = Suite::default().seed(self.seed).light(!self.full);

        let mut report = Report::new(&gpu, &self);
        let mut bar = Bar::default();
        let began = Instant::now();
        for (index, case) in cases.iter().enumerate() {
            bar.count("checking", index, cases.len());
            let outcome = case.run(&gpu, &suite);
            report.add(case.name(), outcome.map(|seen| seen.worst_share).map_err(|fault| fault.to_string()));
        }
        bar.clear();
        report.seconds = began.elapsed().as_secs_f64();

        if self.json { output::json(&report) } else { output::text(&report) }?;
        ensure!(report.passed, "this GPU failed the check; use --backend cpu, and please send us the report");
        Ok(())
    }

    fn cases(&self) -> Result<Vec<Case>> {
        let all = self.full || self.only.is_some();
        let mut cases = if all { weftline_parity::cases() } else { weftline_parity::quick_cases() };
        let Some(name) = &self.only else { return Ok(cases) };
        if !cases.iter().any(|case| case.name().starts_with(name)) {
            let mut families: Vec<_> = cases.iter().map(Case::family).collect();
            families.dedup();
            bail!(Usage(format!("no case begins with `{name}`; use one of {}", families.join(", "))));
        }
        cases.retain(|case| case.name().starts_with(name));
        Ok(cases)
    }

    fn open(&self) -> Result<Gpu> {
        let mut options =
            GpuOptions::default().allow_software(true).guard_bytes(true).features(self.gpu_features.into());
        if let Some(device) = &self.device {
            options = options.device(device);
        }
        Ok(block_on(Gpu::open(options))?)
    }
}
