//! What a sequence leaves behind between steps.

use weftline_kernels::{Draw, Drawn, Sequence};
use weftline_sampling::Sampler;

#[derive(Clone, Debug, Default)]
pub struct Lane {
    pub length: u32,
    /// The token that it drew last.
    pub token: u32,
    pub finished: bool,
    sampler: Option<Sampler>,
    stop: Vec<u32>,
}

impl Lane {
    /// Draws the next token of `sequence` from `logits`, into `drawn`.
    pub fn draw(&mut self, sequence: &Sequence, logits: &[f32], drawn: &mut Drawn) {
        if let Some(Draw::Start { sampler, stop }) = &sequence.draw {
            self.sampler = Some(Sampler::clone(sampler));
            self.stop.clone_from(stop);
        }
        let Some(sampler) = &mut self.sampler else { return };
        match sampler.draw(logits, sequence.mask.as_deref()) {
            Ok(token) => {
                sampler.observe(token);
                drawn.tokens.push(token);
                (self.token, self.finished) = (token, self.stop.contains(&token));
            }
            Err(fault) => (drawn.fault, self.finished) = (Some(fault), true),
        }
    }
}
