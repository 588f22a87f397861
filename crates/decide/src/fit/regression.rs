//! L2-regularised linear and logistic regression on standardised hidden states.

use half::f16;

use super::minimize::minimize;
use crate::head::LinearLayer;
use crate::math::{add_scaled, dot, log_sum_exp, sigmoid, softmax, widen};

/// The loss of one row's outputs against its targets, and the gradient by the outputs.
pub(super) type Loss = fn(&[f64], &[f64]) -> (f64, Vec<f64>);

/// The cross-entropy of a softmax over `outputs`, or of a sigmoid if there is one output.
pub(super) fn cross_entropy(outputs: &[f64], targets: &[f64]) -> (f64, Vec<f64>) {
    let (total, mut gradient) = match outputs {
        &[output] => (log_sum_exp([0.0, output].into_iter()), vec![sigmoid(output)]),
        _ => (log_sum_exp(outputs.iter().copied()), softmax(outputs)),
    };
    add_scaled(&mut gradient, -1.0, targets);
    (total - dot(outputs, targets), gradient)
}

pub(super) fn squared_error(outputs: &[f64], targets: &[f64]) -> (f64, Vec<f64>) {
    let mut errors = outputs.to_vec();
    add_scaled(&mut errors, -1.0, targets);
    (dot(&errors, &errors) / 2.0, errors)
}

/// Standardised hidden states and their targets. Each row is centred, scaled to a length of about 1 with equal
/// variance in every feature, and followed by a 1 for the bias.
pub(super) struct TrainingSet {
    rows: Vec<Vec<f64>>,
    targets: Vec<Vec<f64>>,
    mean: Vec<f64>,
    scale: Vec<f64>,
}

impl TrainingSet {
    /// Standardises `data`, which holds at least one hidden state with its targets.
    pub fn new<'a>(data: impl Iterator<Item = (&'a [f32], Vec<f64>)>) -> Self {
        let (states, targets): (Vec<&[f32]>, Vec<_>) = data.unzip();
        let count = states.len() as f64;
        let width = states[0].len();
        let mut mean = vec![0.0; width];
        let mut variance = vec![0.0; width];
        for state in &states {
            add_scaled(&mut mean, 1.0 / count, &widen(state));
        }
        for state in &states {
            for ((variance, &value), mean) in variance.iter_mut().zip(*state).zip(&mean) {
                *variance += (f64::from(value) - mean).powi(2) / count;
            }
        }
        // A feature that hardly varies would have its rounding noise blown up, and its weight overflow f16.
        let floor = 1e-3 * variance.iter().sum::<f64>() / width as f64 + 1e-6;
        let scale =
            variance.iter().map(|variance| ((variance + floor) * width as f64).sqrt().recip()).collect();
        let mut set = Self { rows: Vec::new(), targets, mean, scale };
        set.rows = states.iter().map(|state| set.standardise(state)).collect();
        set
    }

    fn standardise(&self, state: &[f32]) -> Vec<f64> {
        let features = state.iter().zip(&self.mean).zip(&self.scale);
        features.map(|((&value, mean), scale)| (f64::from(value) - mean) * scale).chain([1.0]).collect()
    }

    /// Minimises the summed loss plus `penalty`/2 times the squared weights. A non-empty `weights` is the
    /// starting point.
    pub fn solve(&self, weights: &mut Vec<f64>, penalty: f64, loss: Loss) {
        let width = self.rows[0].len();
        weights.resize(width * self.targets[0].len(), 0.0);
        minimize(weights, |weights| {
            let mut gradient: Vec<f64> = weights.iter().map(|weight| penalty * weight).collect();
            // The bias, which is last in each row, is not penalised.
            for row in gradient.chunks_mut(width) {
                row[width - 1] = 0.0;
            }
            let mut total = dot(&gradient, weights) / 2.0;
            for (row, targets) in self.rows.iter().zip(&self.targets) {
                let (value, slopes) = loss(&outputs(weights, row), targets);
                total += value;
                for (gradient, slope) in gradient.chunks_mut(width).zip(slopes) {
                    add_scaled(gradient, slope, row);
                }
            }
            (total, gradient)
        });
    }

    pub fn predict(&self, weights: &[f64], state: &[f32]) -> Vec<f64> {
        outputs(weights, &self.standardise(state))
    }

    /// The linear layer that applies `weights` to unstandardised hidden states.
    ///
    /// Each bias is computed after its weights are rounded to f16. Otherwise the rounding error would be
    /// multiplied by the means, which can be large.
    pub fn unstandardise(&self, weights: &[f64]) -> LinearLayer {
        let mut map = LinearLayer { weights: Vec::new(), bias: Vec::new() };
        for row in weights.chunks(self.mean.len() + 1) {
            let plain: Vec<f64> =
                row.iter().zip(&self.scale).map(|(w, scale)| f16::from_f64(w * scale).to_f64()).collect();
            map.bias.push(row[self.mean.len()] - dot(&plain, &self.mean));
            map.weights.extend(plain);
        }
        map
    }
}

fn outputs(weights: &[f64], row: &[f64]) -> Vec<f64> {
    weights.chunks(row.len()).map(|weights| dot(weights, row)).collect()
}
