//! Responses, and the arithmetic that turns log-probabilities or a head's raw values into an answer.

use serde::Serialize;
use serde_json::Value;

use crate::math::{argmax, sigmoid, softmax};
use crate::{Dropped, Kind, Method, Named, Question};

/// The answers to a [`Request`](crate::Request).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Response {
    /// The model's name.
    pub model: String,
    /// An answer for each question, in the request's order.
    pub answers: Named<Answer>,
    /// The tokens that the request evaluated.
    pub usage: Usage,
    /// What clipping took out of the state, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clipped: Option<Dropped>,
    /// Reasons to doubt an answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// The token counts of a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The number of tokens in all prompts. The prefix that the prompts share counts once.
    pub input_tokens: usize,
    /// Always 0: nothing is generated.
    pub output_tokens: usize,
}

/// The answer to one question.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// What was decided.
    #[serde(flatten)]
    pub decision: Decision,
    /// Whether the logits or a head decided.
    pub method: Method,
    /// The numbers behind the decision.
    pub raw: Raw,
    /// For an answer from logits, the total probability that the model gave to the labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_mass: Option<f64>,
    /// With [`Method::Both`], the answer by logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logits: Option<Box<Answer>>,
}

/// What was decided, by the type of the question.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Decision {
    /// The probability of `yes`. In JSON both the type and the field are `noul`.
    #[serde(rename = "noul")]
    #[non_exhaustive]
    YesNo {
        #[serde(rename = "noul")]
        yes: f64,
    },
    /// The likeliest option. `confidence` is 0 when all options are equally likely, and 1 when one is certain.
    #[non_exhaustive]
    Choice { choice: String, probabilities: Named<f64>, confidence: f64 },
    /// `score` is the expected index from 0, which keys `legend` and `probabilities`. `level` is from 1.
    #[non_exhaustive]
    Score { score: f64, legend: Named<Value>, probabilities: Named<f64>, confidence: f64, level: usize },
}

/// The numbers behind a decision. For a head, these are its raw values. For logits, they are the log-odds of
/// yes, each option's log-probability, or the expected level.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Raw {
    /// The one value of a yes/no question or a score.
    One(f64),
    /// A value for each option of a choice.
    ByOption(Named<f64>),
}

impl Answer {
    /// The probability of each outcome in order: yes and no, the options, or the levels.
    pub fn probabilities(&self) -> Vec<f64> {
        match &self.decision {
            Decision::YesNo { yes } => vec![*yes, 1.0 - yes],
            Decision::Choice { probabilities, .. } | Decision::Score { probabilities, .. } => {
                probabilities.iter().map(|(_, &probability)| probability).collect()
            }
        }
    }

    /// The index of the chosen outcome among [`probabilities`](Self::probabilities).
    pub fn outcome(&self) -> usize {
        match self.decision {
            Decision::Score { level, .. } => level - 1,
            _ => argmax(&self.probabilities()),
        }
    }

    /// The answer from logits. `logprobs` holds the log-probability of each label.
    pub(crate) fn by_logits(question: &Question, logprobs: &[f64]) -> Self {
        let (decision, raw) = match question.kind {
            Kind::YesNo => yes_no(logprobs[0] - logprobs[1]),
            Kind::Choice => choice(question, logprobs),
            Kind::Score => {
                let probabilities = softmax(logprobs);
                let expected = 1.0 + mean_index(&probabilities);
                let level = question.logit_cuts.as_ref().map(|cuts| level_by(cuts, expected));
                (score(question, &probabilities, level.unwrap_or(1 + argmax(logprobs))), Raw::One(expected))
            }
        };
        let label_mass = Some(logprobs.iter().map(|log| log.exp()).sum::<f64>().min(1.0));
        Self { decision, method: Method::Logits, raw, label_mass, logits: None }
    }

    /// The answer of a head. `raws` holds one raw value, or one for each option of a choice.
    pub(crate) fn by_head(question: &Question, raws: &[f64]) -> Self {
        let (decision, raw) = match question.kind {
            Kind::YesNo => yes_no(raws[0]),
            Kind::Choice => choice(question, raws),
            Kind::Score => {
                let count = question.outcomes.len();
                let level = match &question.head_cuts {
                    Some(cuts) => level_by(cuts, raws[0]),
                    None => (sigmoid(raws[0]) * (count - 1) as f64 + 1.0).round() as usize,
                };
                let certain: Vec<f64> = (1..=count).map(|other| f64::from(other == level)).collect();
                (score(question, &certain, level), Raw::One(raws[0]))
            }
        };
        Self { decision, method: Method::Head, raw, label_mass: None, logits: None }
    }
}

fn yes_no(log_odds: f64) -> (Decision, Raw) {
    (Decision::YesNo { yes: sigmoid(log_odds) }, Raw::One(log_odds))
}

fn choice(question: &Question, raws: &[f64]) -> (Decision, Raw) {
    let by_option = |values: &[f64]| question.labels().zip(values.iter().copied()).collect();
    let probabilities = softmax(raws);
    let best = argmax(raws);
    let chance = 1.0 / raws.len() as f64;
    let confidence = if raws.len() == 1 { 1.0 } else { (probabilities[best] - chance) / (1.0 - chance) };
    let decision = Decision::Choice {
        choice: question.outcomes[best].0.clone(),
        probabilities: by_option(&probabilities),
        confidence: confidence.clamp(0.0, 1.0),
    };
    (decision, Raw::ByOption(by_option(raws)))
}

fn score(question: &Question, probabilities: &[f64], level: usize) -> Decision {
    let count = probabilities.len();
    let mode = argmax(probabilities);
    let spread: f64 = probabilities.iter().enumerate().map(|(i, p)| p * i.abs_diff(mode) as f64).sum();
    let middle = (count - 1) as f64 / 2.0;
    let even_spread = (0..count).map(|i| (i as f64 - middle).abs()).sum::<f64>() / count as f64;
    let keys = (0..count).map(|index| index.to_string());
    // Clients take a string, list or object here, but no bare number.
    let legend = question.outcomes.iter().map(|(_, description)| match description {
        Value::Number(_) | Value::Bool(_) => description.to_string().into(),
        other => other.clone(),
    });
    Decision::Score {
        score: mean_index(probabilities),
        legend: keys.clone().zip(legend).collect(),
        probabilities: keys.zip(probabilities.iter().copied()).collect(),
        confidence: (1.0 - spread / even_spread).max(0.0),
        level,
    }
}

fn mean_index(probabilities: &[f64]) -> f64 {
    probabilities.iter().enumerate().map(|(index, probability)| index as f64 * probability).sum()
}

/// The level of a score, counted from 1, given the ascending thresholds between its levels.
fn level_by(cuts: &[f64], value: f64) -> usize {
    1 + cuts.iter().filter(|&&cut| cut <= value).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scale() -> Question {
        Question::score("", ["low", "mid", "high"])
    }

    #[test]
    fn a_score_by_logits_follows_the_formulas() {
        let logprobs = [0.05, 0.1, 0.35].map(f64::ln);
        let answer = Answer::by_logits(&scale(), &logprobs);
        let Decision::Score { score, confidence, level, .. } = answer.decision else { panic!() };
        // Normalised: 0.1, 0.2, 0.7. The spread about the mode is 0.4, and an even one's is 2/3.
        assert!((score - 1.6).abs() < 1e-12 && (confidence - 0.4).abs() < 1e-12);
        assert!((answer.label_mass.unwrap() - 0.5).abs() < 1e-12);
        assert_eq!(level, 3);
        assert_eq!(Answer::by_logits(&scale().logit_cuts([1.5, 2.7]), &logprobs).outcome(), 1);
    }

    #[test]
    fn a_heads_score_is_rounded_or_cut() {
        let level = |question: &Question, raw| Answer::by_head(question, &[raw]).outcome() + 1;
        assert_eq!([-1.2, -1.0, 1.0, 1.2].map(|raw| level(&scale(), raw)), [1, 2, 2, 3]);
        assert_eq!([-0.1, 0.0, 4.9, 5.0].map(|raw| level(&scale().head_cuts([0.0, 5.0]), raw)), [1, 2, 2, 3]);
        assert_eq!(Answer::by_head(&scale(), &[0.0]).probabilities(), [0.0, 1.0, 0.0]);
    }

    #[test]
    fn a_choices_confidence_is_its_lead_over_chance() {
        let answer =
            Answer::by_head(&Question::choice("", ["a", "b", "c", "d"]), &[1.0, 7.0, 1.0, 1.0].map(f64::ln));
        let Decision::Choice { choice, confidence, .. } = answer.decision else { panic!() };
        assert_eq!(choice, "b");
        assert!((confidence - 0.6).abs() < 1e-12);
    }
}
