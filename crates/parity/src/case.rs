//! The public types: a test case, the options that it runs with, and its results.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use weftline_kernels::Backend;

use crate::test_round::{Outcome, TestRound};

/// How thoroughly cases run.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    pub(crate) seed: u64,
    rounds: Range<u32>,
    pub(crate) light: bool,
}

impl Default for Suite {
    /// One thorough round, with seed 0.
    fn default() -> Self {
        Self { seed: 0, rounds: 0..1, light: false }
    }
}

impl Suite {
    /// Equal seeds give equal shapes and numbers.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets which rounds to run. Any twelve consecutive rounds visit every size that a case lists.
    pub fn rounds(self, rounds: Range<u32>) -> Self {
        Self { rounds, ..self }
    }

    /// Runs fewer batch sizes, one precision and shorter contexts, for a device that compiles or computes slowly.
    /// The tolerances stay the same.
    pub fn light(self, light: bool) -> Self {
        Self { light, ..self }
    }
}

type Body = Box<dyn Fn(&mut TestRound) -> Outcome + Send + Sync>;

/// One property that every backend must have.
pub struct Case {
    name: String,
    heavy: bool,
    body: Body,
}

impl Case {
    pub(crate) fn new(name: &str, body: impl Fn(&mut TestRound) -> Outcome + Send + Sync + 'static) -> Self {
        Self { name: name.into(), heavy: false, body: Box::new(body) }
    }

    pub(crate) fn heavy(self) -> Self {
        Self { heavy: true, ..self }
    }

    /// The case's name: its family, optionally followed by a slash and a variant, as in `matmul/Q4_K`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The op or the subject that the case tests.
    pub fn family(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |(family, _)| family)
    }

    /// Whether the case takes hundreds of megabytes. Such a case runs only its first round.
    pub fn is_heavy(&self) -> bool {
        self.heavy
    }

    /// Runs the rounds of `suite` until one fails. A panic in the backend counts as a failure.
    pub fn run(&self, backend: &dyn Backend, suite: &Suite) -> Result<Report, Box<Failure>> {
        let mut report = Report::default();
        for round in suite.rounds.clone().take(if self.heavy { 1 } else { usize::MAX }) {
            let mut test = TestRound::new(backend, suite, &self.name, round);
            let problem = match catch_unwind(AssertUnwindSafe(|| (self.body)(&mut test))) {
                Ok(outcome) => outcome.err().map(|error| error.to_string()),
                Err(panic) => {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let text = text.or(panic.downcast_ref::<&str>().copied());
                    Some(format!("it panicked: {}", text.unwrap_or("no message")))
                }
            };
            let log = test.log.take();
            if let Some(problem) = problem {
                return Err(Box::new(Failure {
                    case: self.name.clone(),
                    device: backend.device().name.clone(),
                    seed: suite.seed,
                    round,
                    problem,
                    program: log.program,
                    step: log.step,
                    kernels: log.kernels,
                }));
            }
            report.kernels.extend(log.report.kernels);
            report.worst_share = report.worst_share.max(log.report.worst_share);
        }
        Ok(report)
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// What was observed during a case that passed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Every line that `Runner::explain` gave for a step whose results were checked.
    pub kernels: BTreeSet<String>,
    /// The largest error, as a share of its tolerance.
    pub worst_share: f32,
}

/// How a backend differed from the reference, and how to reproduce the difference.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The name of the case.
    pub case: String,
    /// The name of the backend's device.
    pub device: String,
    /// The seed of the suite.
    pub seed: u64,
    /// The round that failed.
    pub round: u32,
    /// What was wrong.
    pub problem: String,
    /// The precision, then the weights, caches and ops with their shapes, a line each.
    pub program: Vec<String>,
    /// The batch of the last step.
    pub step: String,
    /// The kernels of the last step, from `Runner::explain`.
    pub kernels: Vec<String>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 40;
        let Self { case, device, seed, round, problem, step, .. } = self;
        write!(f, "{case} failed on {device} (seed {seed}, round {round}): {problem}\n  step: {step}")?;
        for (title, lines) in [("program", &self.program), ("kernels", &self.kernels)] {
            write!(f, "\n  {title}:")?;
            lines.iter().take(SHOWN).try_for_each(|line| write!(f, "\n    {line}"))?;
            if lines.len() > SHOWN {
                write!(f, "\n    and {} more", lines.len() - SHOWN)?;
            }
        }
        Ok(())
    }
}

impl std::error::Error for Failure {}
