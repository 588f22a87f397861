//! The L-BFGS optimizer, for smooth convex losses.

use std::collections::VecDeque;

use crate::math::{add_scaled, dot};

const HISTORY_LENGTH: usize = 10;
const MAX_STEPS: usize = 200;
/// The search stops when a step improves the loss by less than this share.
const TOLERANCE: f64 = 1e-5;
/// The line search accepts a step that gains this share of what the slope promises (the Armijo condition).
const SUFFICIENT_DECREASE: f64 = 1e-4;
/// How many step lengths the line search tries, each half the one before.
const LINE_SEARCH_TRIES: i32 = 30;

/// Moves `x` to the minimum of `loss`, which gives its value and gradient.
pub(super) fn minimize(x: &mut Vec<f64>, loss: impl Fn(&[f64]) -> (f64, Vec<f64>)) {
    let (mut value, mut gradient) = loss(x);
    // Recent steps, each with the change of the gradient over it.
    let mut history: VecDeque<(Vec<f64>, Vec<f64>)> = VecDeque::new();
    for _ in 0..MAX_STEPS {
        let uphill = newton_direction(&gradient, &history);
        let slope = dot(&gradient, &uphill);
        let attempt = |length: f64| {
            let mut next = x.clone();
            add_scaled(&mut next, -length, &uphill);
            let (next_value, next_gradient) = loss(&next);
            (next_value < value - SUFFICIENT_DECREASE * length * slope).then_some((
                next,
                next_value,
                next_gradient,
            ))
        };
        let Some((next, next_value, next_gradient)) =
            (0..LINE_SEARCH_TRIES).map(|n| 0.5_f64.powi(n)).find_map(attempt)
        else {
            return;
        };
        let step = difference(&next, x);
        let change = difference(&next_gradient, &gradient);
        if dot(&step, &change) > 0.0 {
            history.push_front((step, change));
            history.truncate(HISTORY_LENGTH);
        }
        let gain = value - next_value;
        *x = next;
        value = next_value;
        gradient = next_gradient;
        if gain < TOLERANCE * value {
            return;
        }
    }
}

/// The gradient times the inverse Hessian that `history`, newest first, suggests.
fn newton_direction(gradient: &[f64], history: &VecDeque<(Vec<f64>, Vec<f64>)>) -> Vec<f64> {
    let mut direction = gradient.to_vec();
    let mut shares = Vec::new();
    for (step, change) in history {
        let share = dot(step, &direction) / dot(step, change);
        add_scaled(&mut direction, -share, change);
        shares.push(share);
    }
    let scale = history.front().map_or(1.0, |(step, change)| dot(step, change) / dot(change, change));
    for value in &mut direction {
        *value *= scale;
    }
    for ((step, change), share) in history.iter().zip(shares).rev() {
        let correction = share - dot(change, &direction) / dot(step, change);
        add_scaled(&mut direction, correction, step);
    }
    direction
}

fn difference(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_finds_the_bottom_of_a_narrow_bowl() {
        let mut x = vec![0.0, 0.0];
        super::minimize(&mut x, |x| {
            let a = x[0] - 3.0;
            let b = x[1] + 2.0;
            (a * a + 1000.0 * b * b, vec![2.0 * a, 2000.0 * b])
        });
        assert!((x[0] - 3.0).abs() < 1e-4 && (x[1] + 2.0).abs() < 1e-4, "{x:?}");
    }
}
