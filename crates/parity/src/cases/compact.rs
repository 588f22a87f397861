//! The whole path through a quantized KV cache, which backends fuse: norm, RoPE, Hadamard transform, cache write,
//! attention and inverse transform.
//!
//! The inputs are computed backwards from rows that quantize in only one way. That needs each key's rotation in
//! advance. So the RoPE angles repeat after `PERIOD` positions, and a token only occurs at positions congruent to
//! it modulo `PERIOD`.

use std::f64::consts::TAU;

use weftline_kernels::{CacheEncoding, Op, Pairing, Precision, Rope};

use super::attention::{AttentionPattern, Layer};
use super::layers::PAIRINGS;
use crate::kv_rows;
use crate::test_round::{Outcome, TestRound};
use crate::tolerance::Tolerance;

const PERIOD: u32 = 32;
/// The norm's epsilon. It is large enough that a head's length can be recovered from the norm's result.
const EPS: f32 = 0.25;

fn hadamard(row: &mut [f32], size: usize) {
    for half in (0..size.ilog2()).map(|level| 1 << level) {
        for (low, high) in row.chunks_mut(2 * half).map(|run| run.split_at_mut(half)) {
            for (a, b) in low.iter_mut().zip(high) {
                let difference = *a - *b;
                *a += *b;
                *b = difference;
            }
        }
    }
    for x in row {
        *x /= (size as f32).sqrt();
    }
}

fn undo_rope(head: &mut [f32], frequencies: &[f32], pairing: Pairing, position: u32) {
    for (pair, &frequency) in frequencies.iter().enumerate() {
        let (a, b) = match pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + frequencies.len()),
        };
        let (sin, cos) = (frequency * position as f32).sin_cos();
        let first = head[a];
        let second = head[b];
        head[a] = first * cos + second * sin;
        head[b] = second * cos - first * sin;
    }
}

fn undo_norm(head: &mut [f32], weight: &[f32]) {
    for (x, weight) in head.iter_mut().zip(weight) {
        *x /= weight;
    }
    let mean = head.iter().map(|x| x * x).sum::<f32>() / head.len() as f32;
    for x in head {
        *x *= (EPS / (1.0 - mean)).sqrt();
    }
}

pub fn run(test: &mut TestRound, pattern: AttentionPattern, encoding: CacheEncoding) -> Outcome {
    let layer = Layer::any(test, pattern, encoding);
    let mut model = test.model();
    let head_size = layer.head_size;
    let width = layer.heads * layer.head_size;
    let size = 1 << head_size.trailing_zeros();
    let pairing = test.one_of(&PAIRINGS);
    let normed = test.within(0..3) > 0;
    let pairs = test.one_of(&[head_size / 2, head_size / 2, head_size / 4]);
    let angles: Vec<_> =
        (0..pairs).map(|pair| (TAU * f64::from(1 + pair % 3) / f64::from(PERIOD)) as f32).collect();
    let gains: Vec<_> = (0..head_size).map(|_| test.rng.between(2.5, 4.0)).collect();

    let caches = layer.caches(&mut model)?;
    let before_hadamard = |rng: &mut _| {
        let mut row = kv_rows::nudged(kv_rows::row(rng, &caches.coarsest));
        hadamard(&mut row, size as usize);
        row
    };
    let values = model.input_rows(width, |rng, _| before_hadamard(rng))?;
    let keys = model.input_rows(width, |rng, token| {
        let mut row = before_hadamard(rng);
        for head in row.chunks_mut(head_size as usize) {
            undo_rope(head, &angles, pairing, token % PERIOD);
            if normed {
                undo_norm(head, &gains);
            }
        }
        row
    })?;
    let queries = model.input_sized(width * layer.gqa_ratio, &[0.3, 0.03, 1.0])?;

    let frequencies = model.floats(pairs, &angles)?;
    let weight = Some(model.floats(head_size, &gains)?);
    let mut norm = |x| {
        if normed { model.push(Op::Norm { x, weight, size: head_size, eps: EPS }) } else { Ok(x) }
    };
    let queries = norm(queries)?;
    let keys = norm(keys)?;
    let mut rotate = |x, last_position| {
        let x =
            model.push(Op::Rope(Rope { last_position, ..Rope::new(x, head_size, frequencies, pairing) }))?;
        model.push(Op::Hadamard { x, size })
    };
    let rotated = rotate(queries, None)?;
    let keys = rotate(keys, None)?;
    let for_sinks = match (pattern, layer.window, layer.sinks) {
        (AttentionPattern::Sinks, Some(window), Some(count)) => rotate(queries, Some(window + count - 1))?,
        _ => rotated,
    };
    let values = model.push(Op::Hadamard { x: values, size })?;
    let attended = layer.attend(&mut model, &caches, [rotated, for_sinks, keys, values])?;
    let restored = model.push(Op::Hadamard { x: attended, size })?;
    model.read(restored)?;
    if test.within(0..4) == 0 {
        model.read_too(test.one_of(&[attended, rotated, keys, values]))?;
    }
    let mut harness = test.start(&model, Precision::Fast, Tolerance::CHAIN)?;
    harness.period = PERIOD;
    harness.check_mixed_batches(70, test.row_counts())
}
