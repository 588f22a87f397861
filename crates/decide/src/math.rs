//! Small sums that several modules share.

pub(crate) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let max = values.clone().fold(f64::MIN, f64::max);
    max + values.map(|value| (value - max).exp()).sum::<f64>().max(1.0).ln()
}

pub(crate) fn softmax(values: &[f64]) -> Vec<f64> {
    // Beside very large values the logarithm of the sum would be rounded away, so this divides.
    let max = values.iter().copied().fold(f64::MIN, f64::max);
    let shares = values.iter().map(|value| (value - max).exp());
    let total: f64 = shares.clone().sum();
    shares.map(|share| share / total).collect()
}

/// The index of the largest value; the first, in a tie.
pub(crate) fn argmax(values: &[f64]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

/// Eight running sums, so that the compiler can use vectors.
pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let (a_chunks, a_rest) = a.as_chunks::<8>();
    let (b_chunks, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..8 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// `target += scale * source`
pub(crate) fn add_scaled(target: &mut [f64], scale: f64, source: &[f64]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target += scale * source);
}

pub(crate) fn widen(row: &[f32]) -> Vec<f64> {
    row.iter().copied().map(f64::from).collect()
}
