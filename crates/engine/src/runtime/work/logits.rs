//! Arithmetic on one row of logits.

use crate::{Error, LogProbs, Result};

pub(super) fn check_finite(row: &[f32]) -> Result<()> {
    // This loop has no early exit, so the compiler vectorizes it.
    let finite = row.iter().fold(true, |finite, value| finite & value.is_finite());
    if finite { Ok(()) } else { Err(Error::NonFinite) }
}

/// The softmax's normalizer: subtract it from a logit to get a log-probability.
fn log_sum_exp(logits: &[f32]) -> f64 {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    f64::from(max) + sum.ln()
}

/// The log-probabilities of the `chosen` token and of the `top` likeliest tokens.
pub(super) fn log_probs(logits: &[f32], chosen: u32, top: u32) -> LogProbs {
    let normalizer = log_sum_exp(logits);
    let log_prob = |token: u32| (f64::from(logits[token as usize]) - normalizer) as f32;
    if top == 0 {
        return LogProbs { chosen: log_prob(chosen), top: Vec::new() };
    }
    let likeliest_first =
        |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));

    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    if (top as usize) < tokens.len() {
        tokens.select_nth_unstable_by(top as usize, likeliest_first);
        tokens.truncate(top as usize);
    }
    tokens.sort_unstable_by(likeliest_first);
    let top = tokens.into_iter().map(|token| (token, log_prob(token))).collect();
    LogProbs { chosen: log_prob(chosen), top }
}

/// A logits hook bans a token with negative infinity, but the sampler takes only finite logits. This zeroes
/// each such logit, and returns a copy of `mask` that forbids its token.
pub(super) fn move_bans_to_mask(logits: &mut [f32], mask: Option<&[u32]>) -> Vec<u32> {
    let words = logits.len().div_ceil(32);
    let mut mask = mask.map_or_else(|| vec![u32::MAX; words], <[u32]>::to_vec);
    mask.resize(words, 0);
    for (token, logit) in logits.iter_mut().enumerate() {
        if *logit == f32::NEG_INFINITY {
            mask[token / 32] &= !(1 << (token % 32));
            *logit = 0.0;
        }
    }
    mask
}
