//! What a sequence leaves behind between steps.

use weftline_kernels::{MAX_DRAFTS, SampledTokens, Sampling, Sequence};
use weftline_sampling::Sampler;

#[derive(Clone, Debug, Default)]
pub struct Slot {
    pub length: u32,
    /// The token that it drew last.
    pub token: u32,
    pub finished: bool,
    /// The first tokens that its sampler drew.
    drafts: Vec<u32>,
    sampler: Option<Sampler>,
    stop: Vec<u32>,
}

impl Slot {
    /// The first `count` tokens that its sampler drew, padded with token 0.
    pub fn proposal(&self, count: u32) -> impl Iterator<Item = u32> {
        self.drafts.iter().copied().chain(std::iter::repeat(0)).take(count as usize)
    }

    /// Takes the new sampler of `sequence`, if it has one.
    pub fn start(&mut self, sequence: &Sequence) {
        if let Some(Sampling::Start { sampler, stop }) = &sequence.sampling {
            self.sampler = Some(Sampler::clone(sampler));
            self.stop.clone_from(stop);
            self.drafts.clear();
        }
    }

    /// Draws the next token from `logits`, into `sampled`.
    pub fn draw(&mut self, logits: &[f32], mask: Option<&[u32]>, sampled: &mut SampledTokens) {
        let Some(sampler) = &mut self.sampler else { return };
        match sampler.draw(logits, mask) {
            Ok(token) => {
                sampler.observe(token);
                sampled.tokens.push(token);
                if self.drafts.len() < MAX_DRAFTS as usize {
                    self.drafts.push(token);
                }
                (self.token, self.finished) = (token, self.stop.contains(&token));
            }
            Err(fault) => (sampled.fault, self.finished) = (Some(fault), true),
        }
    }

    /// Draws from the first of `rows`, and from each further one while its draft is the token just drawn. The
    /// slot has consumed them all, and gives back those that it did not draw from.
    pub fn verify<'a>(
        &mut self,
        rows: impl Iterator<Item = &'a [f32]>,
        drafts: &[u32],
        sampled: &mut SampledTokens,
    ) {
        for (row, logits) in rows.enumerate() {
            self.draw(logits, None, sampled);
            if self.finished || drafts.get(row) != Some(&self.token) {
                break;
            }
        }
        self.length -= (1 + drafts.len() - sampled.tokens.len()) as u32;
    }
}
