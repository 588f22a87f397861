//! The ops that map one row to one row.

use weftline_kernels::{Activation, Pairing, Rope, RopeParams};

/// Eight running sums, because with one a real model waits on every addition.
pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|i| sums[i] += f64::from(a[i]) * f64::from(b[i]));
    }
    a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b)).chain(sums).sum()
}

/// Rounds each run of 32 to the nearest multiple of 1/127 of its largest magnitude.
pub fn round_to_int8(x: &[f32]) -> Vec<f32> {
    let round = |run: &[f32]| -> Vec<f32> {
        let most = run.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
        let inverse = (127.0 / most).min(f32::MAX);
        run.iter().map(|x| (x * inverse).round_ties_even() * (most / 127.0)).collect()
    };
    x.chunks(32).flat_map(round).collect()
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Identity => x,
        Activation::Sigmoid => sigmoid(x),
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => {
            x * sigmoid(2.0 * (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3)))
        }
    }
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<_> = scores.iter().map(|score| (score - most).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

pub fn norm(x: &[f32], weight: Option<&[f32]>, size: usize, eps: f32) -> Vec<f32> {
    let mut out = Vec::new();
    for run in x.chunks(size) {
        let root = (dot(run, run) / size as f64 + f64::from(eps)).sqrt();
        let weight = |i: usize| f64::from(weight.map_or(1.0, |weight| weight[i]));
        out.extend((0..size).map(|i| (f64::from(run[i]) / root * weight(i)) as f32));
    }
    out
}

pub fn turn(rotation: RopeParams, x: &[f32], head_size: u32, frequencies: &[f32], position: u32) -> Vec<f64> {
    let mut out: Vec<f64> = x.iter().map(|&x| x.into()).collect();
    for (i, frequency) in frequencies.iter().enumerate() {
        // The angle is an f32, as it was when the model was trained.
        let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
        let (first, second) = match rotation.pairing {
            Pairing::Adjacent => (2 * i, 2 * i + 1),
            Pairing::Halves => (i, i + frequencies.len()),
        };
        for head in out.chunks_mut(head_size as usize) {
            let a = head[first];
            let b = head[second];
            let magnitude = f64::from(rotation.magnitude);
            head[first] = magnitude * (a * cos - b * sin);
            head[second] = magnitude * (a * sin + b * cos);
        }
    }
    out
}

pub fn rope(rope: &Rope, x: &[f32], frequencies: &[f32], position: u32) -> Vec<f32> {
    let scale = rope
        .position_scale
        .map_or(1.0, |scale| 1.0 + f64::from(scale.strength) * f64::from(position / scale.period).ln_1p());
    let turned = turn(rope.rotation(), x, rope.head_size, frequencies, position);
    turned.iter().map(|x| (x * scale) as f32).collect()
}

pub fn hadamard(x: &[f32], size: usize) -> Vec<f32> {
    let entry = |run: &[f32], i: usize| {
        let term = |j: usize| f64::from(if (i & j).count_ones() & 1 == 0 { run[j] } else { -run[j] });
        ((0..size).map(term).sum::<f64>() / (size as f64).sqrt()) as f32
    };
    x.chunks(size).flat_map(|run| (0..size).map(move |i| entry(run, i))).collect()
}

pub fn route(logits: &[f32], count: usize) -> Vec<f32> {
    let mut experts: Vec<usize> = (0..logits.len()).collect();
    // The sort is stable, and adding zero makes -0.0 and 0.0 a tie.
    experts.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
    experts.truncate(count);
    let shares = softmax(&experts.iter().map(|&expert| logits[expert].into()).collect::<Vec<_>>());
    experts.iter().map(|&expert| expert as f32).chain(shares.iter().map(|&share| share as f32)).collect()
}

pub fn expert_sum(x: &[f32], route: &[f32], scales: Option<&[f32]>) -> Vec<f32> {
    let (experts, shares) = route.split_at(route.len() / 2);
    let width = x.len() / experts.len();
    let term = |chosen: usize, i: usize| {
        let scale = scales.map_or(1.0, |scales| scales[experts[chosen] as usize]);
        f64::from(x[chosen * width + i]) * f64::from(shares[chosen]) * f64::from(scale)
    };
    (0..width).map(|i| (0..experts.len()).map(|chosen| term(chosen, i)).sum::<f64>() as f32).collect()
}
