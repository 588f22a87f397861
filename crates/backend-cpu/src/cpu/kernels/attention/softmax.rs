//! A softmax that takes its scores a stretch at a time.

use std::ops::Range;

use crate::cpu::simd::Simd;
use crate::cpu::simd::math::{exp, reduce};

/// A query's softmax so far: its highest score, and the sum of `exp(score - most)`.
#[derive(Clone, Copy)]
pub struct Softmax {
    pub most: f32,
    pub total: f32,
}

impl Softmax {
    /// Turns `scores` into weights, zero outside `seen`, and rescales the earlier `sums` to match.
    #[inline(always)]
    pub fn absorb<S: Simd>(
        &mut self,
        s: S,
        scores: &mut [f32],
        scale: f32,
        seen: Range<usize>,
        sums: &mut [f32],
    ) {
        for scores in scores.chunks_exact_mut(S::LANES) {
            s.store(scores, s.mul(s.load(scores), s.splat(scale)));
        }
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);
        let mut most = s.splat(self.most);
        for scores in scores.chunks_exact(S::LANES) {
            most = s.max(most, s.load(scores));
        }
        let most = reduce(s, most, |a, b| if a > b { a } else { b });
        let fade = exp(s, s.splat(self.most - most));
        let mut total = s.splat(0.0);
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weights = exp(s, s.sub(s.load(scores), s.splat(most)));
            s.store(scores, weights);
            total = s.add(total, weights);
        }
        for sums in sums.chunks_exact_mut(S::LANES) {
            s.store(sums, s.mul(s.load(sums), fade));
        }
        *self = Self { most, total: self.total * reduce(s, fade, |a, _| a) + reduce(s, total, |a, b| a + b) };
    }
}

/// Joins results over different positions. Each is its weighted values, then its softmax.
#[inline(always)]
pub fn merge<'a>(partials: impl Iterator<Item = &'a [f32]> + Clone, out: &mut [f32]) {
    let size = out.len();
    let most = partials.clone().fold(f32::MIN, |most, partial| most.max(partial[size]));
    let mut total = 0.0;
    out.fill(0.0);
    for partial in partials {
        let share = (partial[size] - most).exp();
        total += share * partial[size + 1];
        out.iter_mut().zip(partial).for_each(|(out, sum)| *out += share * sum);
    }
    out.iter_mut().for_each(|out| *out /= total);
}
