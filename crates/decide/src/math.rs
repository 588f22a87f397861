//! Small numeric functions that several modules share.

pub(crate) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let max = values.clone().fold(f64::MIN, f64::max);
    max + values.map(|value| (value - max).exp()).sum::<f64>().max(1.0).ln()
}

pub(crate) fn softmax(values: &[f64]) -> Vec<f64> {
    // This divides by the sum, since subtracting its logarithm from very large values would be rounded away.
    let max = values.iter().copied().fold(f64::MIN, f64::max);
    let shares = values.iter().map(|value| (value - max).exp());
    let total: f64 = shares.clone().sum();
    shares.map(|share| share / total).collect()
}

/// The index of the largest value. In a tie, the first index wins.
pub(crate) fn argmax(values: &[f64]) -> usize {
    let mut best = 0;
    for (index, &value) in values.iter().enumerate() {
        if value > values[best] {
            best = index;
        }
    }
    best
}

/// The dot product. It keeps eight running sums, so that the compiler can use SIMD.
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
    for (target, source) in target.iter_mut().zip(source) {
        *target += scale * source;
    }
}

pub(crate) fn widen(row: &[f32]) -> Vec<f64> {
    row.iter().copied().map(f64::from).collect()
}
