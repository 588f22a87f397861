//! The report of `weftline check`, as JSON for scripts and as Markdown for an issue tracker.

use std::env::consts::{ARCH, OS};
use std::fmt;

use serde::Serialize;
use serde_json::Value;
use weftline_backend_wgpu::Gpu;

use super::Check;
use crate::commands::devices;

#[derive(Default, Serialize)]
pub struct Report {
    pub passed: bool,
    version: &'static str,
    system: String,
    adapter: Value,
    gpu_features: String,
    rules: Vec<&'static str>,
    seed: u64,
    full: bool,
    pub seconds: f64,
    cases: Vec<CaseOutcome>,
}

#[derive(Serialize)]
struct CaseOutcome {
    name: String,
    /// The largest error as a share of its tolerance, if the case passed.
    tolerance_used: Option<f32>,
    failure: Option<String>,
}

impl Report {
    pub fn new(gpu: &Gpu, check: &Check) -> Self {
        Self {
            passed: true,
            version: env!("CARGO_PKG_VERSION"),
            system: format!("{OS} {ARCH}"),
            adapter: devices::as_json(gpu.adapter()),
            gpu_features: format!("{:?}", check.gpu_features).to_lowercase(),
            rules: gpu.rules(),
            seed: check.seed,
            full: check.full,
            ..Self::default()
        }
    }

    pub fn add(&mut self, name: &str, outcome: Result<f32, String>) {
        self.passed &= outcome.is_ok();
        self.cases.push(CaseOutcome {
            name: name.into(),
            tolerance_used: outcome.clone().ok(),
            failure: outcome.err(),
        });
    }

    fn failures(&self) -> impl Iterator<Item = &str> {
        self.cases.iter().filter_map(|case| case.failure.as_deref())
    }
}

/// Formats the report as Markdown, which also reads well on a terminal.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// How many failures are shown in full. Each takes up to a hundred lines, and one fault often fails
        /// many cases.
        const DETAILED: usize = 3;
        let Self { version, system, adapter, gpu_features, seed, seconds, .. } = self;
        let [name, api, kind, driver] =
            ["name", "api", "kind", "driver"].map(|key| adapter[key].as_str().unwrap_or_default());
        let features: Vec<_> =
            adapter["features"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let count = self.cases.len();
        let failed = self.failures().count();
        let worst = self.cases.iter().filter_map(|case| case.tolerance_used).fold(0.0, f32::max);

        writeln!(f, "```text\nweftline  {version} on {system}")?;
        writeln!(f, "adapter   {name} ({api}, {kind})\ndriver    {driver}")?;
        writeln!(f, "features  {} ({gpu_features} in use)", features.join(", "))?;
        writeln!(f, "kernels   {}", self.rules.join(", "))?;
        writeln!(f, "suite     {}, seed {seed}, {seconds:.1} s", if self.full { "full" } else { "quick" })?;
        writeln!(
            f,
            "passed    {} of {count}, using up to {:.0}% of a tolerance",
            count - failed,
            100.0 * worst
        )?;
        for (index, failure) in self.failures().enumerate() {
            let summary = failure.lines().next().unwrap_or_default();
            writeln!(f, "\n{}", if index < DETAILED { failure } else { summary })?;
        }
        match failed {
            0 => writeln!(f, "```\nPASS: {name} agrees with the reference."),
            _ => writeln!(f, "```\nFAIL: {name} failed {failed} of {count} cases."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_failure_fails_the_check_and_is_quoted() {
        let mut report =
            Report { passed: true, adapter: serde_json::json!({"name": "Card"}), ..Report::default() };
        report.add("norm", Ok(0.25));
        assert!(
            report
                .to_string()
                .ends_with("using up to 25% of a tolerance\n```\nPASS: Card agrees with the reference.\n")
        );
        report.add("rope", Err("rope failed\n  step: 3 rows".into()));
        report.add("embed", Ok(0.0));
        assert!(!report.passed);
        assert!(
            report
                .to_string()
                .ends_with("rope failed\n  step: 3 rows\n```\nFAIL: Card failed 1 of 3 cases.\n")
        );
    }
}
