//! Arithmetic on one row of logits.

use crate::{Error, LogProbs, Result};

pub(super) fn check_finite(row: &[f32]) -> Result<()> {
    // Without an early exit, so that it is vectorised.
    let finite = row.iter().fold(true, |finite, value| finite & value.is_finite());
    if finite { Ok(()) } else { Err(Error::NonFinite) }
}

/// What to subtract from a logit to get its log-probability.
pub(super) fn log_sum_exp(logits: &[f32]) -> f64 {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    f64::from(most) + logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln()
}

pub(super) fn log_probs(logits: &[f32], chosen: u32, top: u32) -> LogProbs {
    let total = log_sum_exp(logits);
    let of = |token: u32| (f64::from(logits[token as usize]) - total) as f32;
    let order = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    if (top as usize) < tokens.len() {
        tokens.select_nth_unstable_by(top as usize, order);
        tokens.truncate(top as usize);
    }
    tokens.sort_unstable_by(order);
    LogProbs { chosen: of(chosen), top: tokens.into_iter().map(|token| (token, of(token))).collect() }
}

/// A sampler takes only finite logits, so this moves each negative infinity into a copy of `mask`.
pub(super) fn mask_bans(logits: &mut [f32], mask: Option<&[u32]>) -> Vec<u32> {
    let words = logits.len().div_ceil(32);
    let mut mask = mask.map_or_else(|| vec![u32::MAX; words], <[u32]>::to_vec);
    mask.resize(words, 0);
    for (token, logit) in logits.iter_mut().enumerate().filter(|(_, logit)| **logit == f32::NEG_INFINITY) {
        mask[token / 32] &= !(1 << (token % 32));
        *logit = 0.0;
    }
    mask
}
