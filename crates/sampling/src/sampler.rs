use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::{Error, MAX_TOP_K, Settings, gumbel};

/// Everything that sets one token apart from the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Adjustment {
    /// Added to the logit; negative infinity if the token is banned.
    pub bias: f32,
    /// How often the reply holds the token.
    pub count: u32,
    /// The position after the token's last occurrence in prompt and reply; 0 if it has none.
    pub seen_until: u32,
}

/// The settings and the history of one reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampler {
    settings: Settings,
    vocabulary: u32,
    position: u32,
    adjustments: BTreeMap<u32, Adjustment>,
}

impl Sampler {
    /// A sampler for the reply to `prompt`.
    pub fn new(settings: Settings, vocabulary: u32, prompt: &[u32]) -> Result<Self, Error> {
        settings.validate(vocabulary)?;
        if let Some(&token) = prompt.iter().find(|&&token| token >= vocabulary) {
            return Err(Error::Token { token, vocabulary });
        }
        let mut adjustments = BTreeMap::<u32, Adjustment>::new();
        let bans = settings.banned.iter().map(|&token| (token, f32::NEG_INFINITY));
        for (token, bias) in bans.chain(settings.bias.iter().copied()) {
            adjustments.entry(token).or_default().bias += bias;
        }
        if settings.has_penalties() {
            let old = prompt.len().saturating_sub(settings.repeat_last_n as usize);
            for (&token, until) in prompt.iter().zip(1..).skip(old) {
                adjustments.entry(token).or_default().seen_until = until;
            }
        }
        Ok(Self { settings, vocabulary, position: prompt.len() as u32, adjustments })
    }

    /// A sampler for drafts of this one's next tokens. It has the same noise, so from like logits it draws
    /// the same token. It has no bans, bias or penalties, and ranks at most [`MAX_TOP_K`] candidates.
    pub fn for_drafts(&self) -> Self {
        let Settings { soft_cap, temperature, top_p, min_p, seed, .. } = self.settings;
        let top_k = self.settings.candidates(self.vocabulary).min(MAX_TOP_K);
        let settings = Settings { soft_cap, temperature, top_k, top_p, min_p, seed, ..Settings::default() };
        Self { settings, adjustments: BTreeMap::new(), ..*self }
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The number of logits that a draw takes.
    pub fn vocabulary(&self) -> u32 {
        self.vocabulary
    }

    /// The position of the next token: the length of the prompt and the reply so far.
    pub fn position(&self) -> u32 {
        self.position
    }

    /// The tokens that are biased, banned or open to a penalty, for a device that takes over the reply.
    pub fn adjustments(&self) -> impl ExactSizeIterator<Item = (u32, Adjustment)> {
        self.adjustments.iter().map(|(&token, &adjustment)| (token, adjustment))
    }

    /// Adds `token` to the reply.
    pub fn observe(&mut self, token: u32) {
        self.position += 1;
        if self.settings.has_penalties() && token < self.vocabulary {
            let adjustment = self.adjustments.entry(token).or_default();
            adjustment.count += 1;
            adjustment.seen_until = self.position;
        }
    }

    /// Draws the next token, without observing it: of the [`distribution`](Self::distribution)'s tokens, the one
    /// with the highest `(logit - highest logit) / temperature +` [`gumbel`], with ties going to the lower id.
    /// A `mask` allows token `t` if bit `t % 32` of its word `t / 32` is set.
    pub fn draw(&self, logits: &[f32], mask: Option<&[u32]>) -> Result<u32, Error> {
        let score = |(token, probability): (u32, f64)| {
            (token, probability.ln() + gumbel(self.settings.seed, self.position, token))
        };
        let scores = self.distribution(logits, mask)?.into_iter().map(score);
        let best = scores.max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)));
        best.map(|(token, _)| token).ok_or(Error::NoCandidate)
    }

    /// The tokens that the next draw can give and their probabilities, likeliest first.
    pub fn distribution(&self, logits: &[f32], mask: Option<&[u32]>) -> Result<Vec<(u32, f64)>, Error> {
        let Settings { temperature, top_p, min_p, .. } = self.settings;
        let ranked =
            likeliest(&self.adjust(logits, mask)?, self.settings.candidates(self.vocabulary) as usize);
        let &(best, most) = ranked.first().ok_or(Error::NoCandidate)?;
        if temperature == 0.0 {
            return Ok(vec![(best, 1.0)]);
        }
        let weigh =
            |&(token, logit): &(u32, f32)| (token, (f64::from(logit - most) / f64::from(temperature)).exp());
        let mut kept: Vec<_> = ranked.iter().map(weigh).collect();

        let wanted = f64::from(top_p) * kept.iter().map(|(_, weight)| weight).sum::<f64>();
        let mut total = 0.0;
        let mut count = 0;
        for &(_, weight) in &kept {
            if count > 0 && (total >= wanted || weight < f64::from(min_p)) {
                break;
            }
            total += weight;
            count += 1;
        }
        kept.truncate(count);
        kept.iter_mut().for_each(|(_, weight)| *weight /= total);
        Ok(kept)
    }

    /// Applies everything that comes before the temperature. Excluded tokens become negative infinity.
    fn adjust<'a>(&self, logits: &'a [f32], mask: Option<&[u32]>) -> Result<Cow<'a, [f32]>, Error> {
        if logits.len() != self.vocabulary as usize {
            return Err(Error::Length { found: logits.len(), vocabulary: self.vocabulary });
        }
        // Without an early exit, so that it is vectorised.
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Err(Error::NonFinite);
        }
        let settings = &self.settings;
        let mut logits = Cow::Borrowed(logits);
        if let Some(cap) = settings.soft_cap {
            logits.to_mut().iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
        for (&token, adjustment) in &self.adjustments {
            let logit = &mut logits.to_mut()[token as usize];
            *logit += adjustment.bias;
            if adjustment.seen_until > 0 && self.position - adjustment.seen_until < settings.repeat_last_n {
                let penalty = settings.repeat_penalty;
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
            if adjustment.count > 0 {
                *logit -= settings.presence_penalty + settings.frequency_penalty * adjustment.count as f32;
            }
        }
        if let Some(mask) = mask {
            for (token, logit) in logits.to_mut().iter_mut().enumerate() {
                if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        Ok(logits)
    }
}

/// The `count` highest logits above negative infinity, in order, with ties going to the lower id.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    // Adding zero makes -0.0 and 0.0 a tie.
    let order = |a: &(u32, f32), b: &(u32, f32)| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0));
    let mut kept = Vec::new();
    let mut floor = f32::NEG_INFINITY;
    for (&logit, token) in logits.iter().zip(0..) {
        if logit > floor {
            kept.push((token, logit));
            // Thinning now and then raises the floor, so that most tokens cost one comparison.
            if kept.len() == 2 * count {
                floor = kept.select_nth_unstable_by(count - 1, order).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}
