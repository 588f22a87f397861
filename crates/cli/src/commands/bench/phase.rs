//! The timed runs of one phase, prefill or decode.

use std::time::Duration;

use anyhow::Result;
use weftline::{Model, Speculation, Timing, Usage};

use crate::progress::Bar;

/// One timed run.
pub struct TimedRun {
    pub tokens_per_second: f64,
    /// The token counts and times of each sequence.
    pub usages: Vec<Usage>,
}

/// The timed runs of prefill or of decode. A phase that was skipped has no runs.
#[derive(Default)]
pub struct PhaseRuns {
    samples: Vec<TimedRun>,
    pub timings: Vec<Timing>,
}

impl PhaseRuns {
    /// Calls `run` once to warm up, and then `runs` more times to measure.
    pub fn measure(
        model: &Model,
        label: &'static str,
        runs: usize,
        mut run: impl FnMut() -> Result<TimedRun>,
    ) -> Result<Self> {
        let mut bar = Bar::default();
        bar.count(label, 0, runs);
        // The warm-up compiles shaders and grows the KV cache.
        run()?;
        model.take_timings();
        let mut samples = Vec::new();
        for done in 0..runs {
            bar.count(label, done, runs);
            samples.push(run()?);
        }
        Ok(Self { samples, timings: model.take_timings() })
    }

    /// Tokens per second, in the order of the runs.
    pub fn speeds(&self) -> Vec<f64> {
        self.samples.iter().map(|sample| sample.tokens_per_second).collect()
    }

    /// The median of the runs' tokens per second.
    pub fn speed(&self) -> Option<f64> {
        median(self.speeds())
    }

    pub fn describe(&self) -> Option<String> {
        let slowest = self.speeds().into_iter().reduce(f64::min)?;
        let fastest = self.speeds().into_iter().reduce(f64::max)?;
        Some(format!("{:.1} tokens/s (from {slowest:.1} to {fastest:.1})", self.speed()?))
    }

    /// The speculative decoding counts of all runs together.
    pub fn speculation(&self) -> Speculation {
        let mut total = Speculation::default();
        for usage in self.samples.iter().flat_map(|sample| &sample.usages) {
            total += usage.speculation;
        }
        total
    }

    /// The time per output token after the first, in milliseconds.
    pub fn step_ms(&self) -> Option<f64> {
        self.milliseconds_for_each(|usage| u64::from(usage.generated_tokens) - 1)
    }

    /// The time per round of speculative decoding, in milliseconds.
    pub fn round_ms(&self) -> Option<f64> {
        self.milliseconds_for_each(|usage| usage.speculation.rounds)
    }

    /// The mean number of tokens that a round yields: the accepted draft tokens, and the one that the target
    /// model adds.
    pub fn tokens_per_round(&self) -> Option<f64> {
        let Speculation { rounds, accepted, .. } = self.speculation();
        (rounds > 0).then(|| 1.0 + accepted as f64 / rounds as f64)
    }

    fn milliseconds_for_each(&self, count: impl Fn(&Usage) -> u64) -> Option<f64> {
        let of_run = |TimedRun { usages, .. }: &TimedRun| {
            let time: Duration = usages.iter().map(|usage| usage.decode).sum();
            let count: u64 = usages.iter().map(&count).sum();
            (count > 0).then(|| 1000.0 * time.as_secs_f64() / count as f64)
        };
        median(self.samples.iter().filter_map(of_run).collect())
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_sample_or_between_the_two() {
        assert_eq!(median(vec![9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(vec![9.0, 1.0, 2.0, 3.0]), Some(2.5));
        assert_eq!(median(Vec::new()), None);
    }

    #[test]
    fn rounds_and_steps_share_out_the_time_after_the_first_token() {
        let mut usage = Usage::default();
        usage.decode = Duration::from_secs(3);
        usage.generated_tokens = 13;
        let part = |usage| PhaseRuns {
            samples: vec![TimedRun { tokens_per_second: 0.0, usages: vec![usage] }],
            timings: Vec::new(),
        };
        assert_eq!((part(usage).step_ms(), part(usage).round_ms()), (Some(250.0), None));
        usage.speculation.rounds = 4;
        usage.speculation.accepted = 8;
        assert_eq!((part(usage).round_ms(), part(usage).tokens_per_round()), (Some(750.0), Some(3.0)));
    }
}
