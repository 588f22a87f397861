//! Matches patterns with look-around, within a budget of work.
//!
//! fancy-regex takes a limit on backtracking when it compiles a pattern, and does not tell how much of it a search
//! used. So a search tries ever higher limits, and the budget pays for each limit in full.

use fancy_regex::{Error, Regex, RegexBuilder, RuntimeError};

const LIMITS: [usize; 6] = [1 << 5, 1 << 8, 1 << 11, 1 << 14, 1 << 17, 1 << 20];
/// A step may scan the whole text, so it counts once more for each this many bytes.
const BYTES_PER_STEP: usize = 256;

/// A pattern that needs a backtracking matcher.
pub(super) struct Backtracking {
    source: String,
    /// The pattern, compiled for each of the [`LIMITS`] that has been needed.
    compiled: Vec<Regex>,
}

impl Backtracking {
    pub fn new(source: String) -> Result<Self, String> {
        let compiled = vec![compile(&source, LIMITS[0])?];
        Ok(Self { source, compiled })
    }

    /// Searches `text`, and takes the steps from `steps_left`.
    pub fn is_match(&mut self, text: &str, steps_left: &mut usize) -> Result<bool, String> {
        for (index, limit) in LIMITS.into_iter().enumerate() {
            let cost = limit.saturating_mul(1 + text.len() / BYTES_PER_STEP);
            if cost > *steps_left {
                break;
            }
            *steps_left -= cost;
            if index == self.compiled.len() {
                self.compiled.push(compile(&self.source, limit)?);
            }
            match self.compiled[index].is_match(text) {
                Err(Error::RuntimeError(RuntimeError::BacktrackLimitExceeded)) => {}
                outcome => return outcome.map_err(|cause| cause.to_string()),
            }
        }
        Err("it exceeds the limit on backtracking for one reply; simplify the schema's patterns".to_owned())
    }
}

fn compile(source: &str, limit: usize) -> Result<Regex, String> {
    RegexBuilder::new(source).backtrack_limit(limit).build().map_err(|cause| cause.to_string())
}
