//! The metrics of a fit: accuracy, expected calibration error (ECE) and Brier score.

use serde::Serialize;

use crate::{Answer, Decision};

const BINS: usize = 10;

/// How well answers match their labels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Quality {
    /// The share of answers that are right.
    pub accuracy: f64,
    /// The expected calibration error: the mean gap between confidence and accuracy, over ten bins of
    /// confidence. 0 is best.
    pub calibration_error: f64,
    /// The Brier score: the mean squared distance from the probabilities to the truth, from 0 (best) to 2.
    pub brier: f64,
    /// For a score, the mean distance from the right level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level_error: Option<f64>,
}

impl Quality {
    /// Measures `answers`, each of which comes with the index of the right outcome.
    pub(super) fn of(answers: impl ExactSizeIterator<Item = (Answer, usize)>) -> Self {
        let share = 1.0 / answers.len() as f64;
        let mut quality = Self::default();
        let mut gaps = [0.0; BINS];
        let mut right = 0;
        for (answer, label) in answers {
            let probabilities = answer.probabilities();
            let chosen = answer.outcome();
            let confidence = probabilities[chosen];
            right += u32::from(chosen == label);
            gaps[((confidence * BINS as f64) as usize).min(BINS - 1)] +=
                share * (confidence - f64::from(chosen == label));
            let errors =
                probabilities.iter().enumerate().map(|(index, p)| (p - f64::from(index == label)).powi(2));
            quality.brier += share * errors.sum::<f64>();
            if matches!(answer.decision, Decision::Score { .. }) {
                *quality.level_error.get_or_insert(0.0) += share * chosen.abs_diff(label) as f64;
            }
        }
        let calibration_error = gaps.iter().map(|gap| gap.abs()).sum();
        Self { accuracy: f64::from(right) * share, calibration_error, ..quality }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Question;

    #[test]
    fn being_sure_to_three_quarters_and_right_half_the_time_is_a_quarter_off() {
        let answer = Answer::by_head(&Question::yes_no(""), &[3.0_f64.ln()]);
        let quality = Quality::of([(answer.clone(), 0), (answer, 1)].into_iter());
        assert_eq!(quality.accuracy, 0.5);
        assert!((quality.calibration_error - 0.25).abs() < 1e-12 && (quality.brier - 0.625).abs() < 1e-12);
    }
}
