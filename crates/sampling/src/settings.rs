//! Sampling parameters: temperature, top-k, top-p, min-p, penalties and logit bias.

use std::ops::RangeInclusive;

use crate::Error;

/// The sampling parameters. The fields are in the order in which they apply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The soft cap, which replaces every logit with `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f32>,
    /// Tokens that are never sampled.
    pub banned: Vec<u32>,
    /// The logit bias: tokens, each with an amount to add to its logit. Negative infinity bans a token.
    pub bias: Vec<(u32, f32)>,
    /// The repetition penalty, which divides a positive logit and multiplies a negative logit. It applies
    /// once to each distinct token among the last [`repeat_last_n`](Self::repeat_last_n) tokens of the prompt
    /// and the reply. A value of 1 turns it off.
    pub repeat_penalty: f32,
    /// The number of latest tokens that the repetition penalty considers.
    pub repeat_last_n: u32,
    /// The presence penalty, which is subtracted from the logit of each token that the reply already
    /// contains.
    pub presence_penalty: f32,
    /// The frequency penalty, which is subtracted from a token's logit once for each time that the reply
    /// contains the token.
    pub frequency_penalty: f32,
    /// The temperature, which divides the logits. A value of 0 is greedy sampling.
    pub temperature: f32,
    /// Top-k sampling keeps this many of the most likely tokens. A value of 0 keeps all tokens.
    pub top_k: u32,
    /// Top-p (nucleus) sampling keeps the fewest of the most likely tokens that make up this share of the
    /// probability that top-k left. A value of 1 turns it off.
    pub top_p: f32,
    /// Min-p sampling keeps the tokens whose probability is at least this fraction of the highest
    /// probability. A value of 0 turns it off.
    pub min_p: f32,
    /// The random seed. The same seed, position and logits always give the same token.
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            soft_cap: None,
            banned: Vec::new(),
            bias: Vec::new(),
            repeat_penalty: 1.0,
            repeat_last_n: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            temperature: 0.7,
            top_k: 40,
            top_p: 0.9,
            min_p: 0.0,
            seed: 0,
        }
    }
}

/// The largest magnitude of a setting. It is far beyond any useful value, and small enough that arithmetic on
/// an ordinary logit cannot overflow.
const MAX_MAGNITUDE: f32 = 1e9;

/// The values that a setting may take.
struct ValidRange {
    values: RangeInclusive<f32>,
    /// The range in words, for error messages.
    description: &'static str,
}

const POSITIVE: ValidRange =
    ValidRange { values: 1.0 / MAX_MAGNITUDE..=MAX_MAGNITUDE, description: "above 0 and at most 1e9" };
const NON_NEGATIVE: ValidRange = ValidRange { values: 0.0..=MAX_MAGNITUDE, description: "between 0 and 1e9" };
const SIGNED: ValidRange =
    ValidRange { values: -MAX_MAGNITUDE..=MAX_MAGNITUDE, description: "between -1e9 and 1e9" };
const PROBABILITY: ValidRange = ValidRange { values: 0.0..=1.0, description: "between 0 and 1" };

impl ValidRange {
    fn check(&self, name: &'static str, value: f32) -> Result<(), Error> {
        if !self.values.contains(&value) {
            return Err(Error::Setting { name, range: self.description, value });
        }
        Ok(())
    }
}

impl Settings {
    /// The settings for greedy sampling, which always picks the most likely token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// The number of most likely tokens that sampling has to rank.
    pub fn candidates(&self, vocabulary: u32) -> u32 {
        match self.top_k {
            _ if self.temperature == 0.0 => 1,
            0 => vocabulary,
            top_k => top_k.min(vocabulary),
        }
    }

    /// Whether any penalty is on, so that earlier tokens can change a logit.
    pub fn has_penalties(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Checks every value against its range, and every token against the vocabulary.
    pub fn validate(&self, vocabulary: u32) -> Result<(), Error> {
        if let Some(cap) = self.soft_cap {
            POSITIVE.check("the soft cap", cap)?;
        }
        POSITIVE.check("the repeat penalty", self.repeat_penalty)?;
        SIGNED.check("the presence penalty", self.presence_penalty)?;
        SIGNED.check("the frequency penalty", self.frequency_penalty)?;
        NON_NEGATIVE.check("the temperature", self.temperature)?;
        PROBABILITY.check("top-p", self.top_p)?;
        PROBABILITY.check("min-p", self.min_p)?;
        for &(_, bias) in &self.bias {
            if bias != f32::NEG_INFINITY {
                SIGNED.check("a bias", bias)?;
            }
        }
        let biased = self.bias.iter().map(|(token, _)| token);
        for &token in self.banned.iter().chain(biased) {
            if token >= vocabulary {
                return Err(Error::Token { token, vocabulary });
            }
        }
        Ok(())
    }
}
