use crate::Error;

/// How tokens are drawn. The fields are in the order in which they apply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// Bounds every logit by `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f32>,
    /// Tokens that are never drawn.
    pub banned: Vec<u32>,
    /// Amounts to add to the logits of single tokens. Negative infinity bans a token.
    pub bias: Vec<(u32, f32)>,
    /// Divides a positive logit and multiplies a negative one, once for each distinct token among the
    /// last [`repeat_last_n`](Self::repeat_last_n) of prompt and reply. 1 is off.
    pub repeat_penalty: f32,
    /// How far back the repeat penalty looks.
    pub repeat_last_n: u32,
    /// Subtracted from the logit of each token that the reply already holds.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that the reply holds it.
    pub frequency_penalty: f32,
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest of those whose share of their total reaches this. 1 is off.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest. 0 is off.
    pub min_p: f32,
    /// Equal seeds give equal draws.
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

/// Far beyond any useful setting, and small enough that no arithmetic on a sane logit overflows.
const LARGE: f32 = 1e9;

impl Settings {
    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// How many of the likeliest tokens a draw has to rank.
    pub fn candidates(&self, vocabulary: u32) -> u32 {
        match self.top_k {
            _ if self.temperature == 0.0 => 1,
            0 => vocabulary,
            top_k => top_k.min(vocabulary),
        }
    }

    /// Whether the tokens so far can change a logit.
    pub fn has_penalties(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Checks every value against its range, and every token against the vocabulary.
    pub fn validate(&self, vocabulary: u32) -> Result<(), Error> {
        let positive = ("above 0 and at most 1e9", 1.0 / LARGE..=LARGE);
        let signed = ("between -1e9 and 1e9", -LARGE..=LARGE);
        let share = ("between 0 and 1", 0.0..=1.0);
        let temperature = ("between 0 and 1e9", 0.0..=LARGE);
        let values = [
            ("the soft cap", self.soft_cap.unwrap_or(1.0), &positive),
            ("the repeat penalty", self.repeat_penalty, &positive),
            ("the presence penalty", self.presence_penalty, &signed),
            ("the frequency penalty", self.frequency_penalty, &signed),
            ("the temperature", self.temperature, &temperature),
            ("top-p", self.top_p, &share),
            ("min-p", self.min_p, &share),
        ];
        let biases = self.bias.iter().filter(|(_, bias)| *bias != f32::NEG_INFINITY);
        for (name, value, (range, allowed)) in
            values.into_iter().chain(biases.map(|b| ("a bias", b.1, &signed)))
        {
            if !allowed.contains(&value) {
                return Err(Error::Setting { name, range, value });
            }
        }
        let mut tokens = self.banned.iter().chain(self.bias.iter().map(|(token, _)| token));
        tokens
            .find(|&&token| token >= vocabulary)
            .map_or(Ok(()), |&token| Err(Error::Token { token, vocabulary }))
    }
}
