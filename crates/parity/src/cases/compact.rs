//! The whole way into a compact cache, which backends fuse: norm, rope, Hadamard, write, attention and back.
//!
//! The inputs are worked backwards from rows that round in only one way. To know a key's turn in advance, the
//! frequencies repeat after `PERIOD` positions, and a token comes only at positions equal to it modulo that.

use std::f64::consts::TAU;

use weftline_kernels::{CacheEncoding, Op, Pairing, Precision, Rope};

use super::attention::{Layer, Reach};
use super::layers::PAIRINGS;
use crate::storable;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial};

const PERIOD: u32 = 32;
/// So large that a norm does not lose the length of a head.
const EPS: f32 = 0.25;

fn hadamard(row: &mut [f32], size: usize) {
    for half in (0..size.ilog2()).map(|level| 1 << level) {
        for (low, high) in row.chunks_mut(2 * half).map(|run| run.split_at_mut(half)) {
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    row.iter_mut().for_each(|x| *x /= (size as f32).sqrt());
}

fn undo_rope(head: &mut [f32], frequencies: &[f32], pairing: Pairing, position: u32) {
    for (pair, &frequency) in frequencies.iter().enumerate() {
        let (a, b) = match pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + frequencies.len()),
        };
        let (sin, cos) = (frequency * position as f32).sin_cos();
        (head[a], head[b]) = (head[a] * cos + head[b] * sin, head[b] * cos - head[a] * sin);
    }
}

fn undo_norm(head: &mut [f32], weight: &[f32]) {
    head.iter_mut().zip(weight).for_each(|(x, weight)| *x /= weight);
    let mean = head.iter().map(|x| x * x).sum::<f32>() / head.len() as f32;
    head.iter_mut().for_each(|x| *x *= (EPS / (1.0 - mean)).sqrt());
}

pub fn run(t: &mut Trial, reach: Reach, encoding: CacheEncoding) -> Outcome {
    let layer = Layer::any(t, reach, encoding);
    let mut model = t.model();
    let head_size = layer.head_size;
    let width = layer.heads * layer.head_size;
    let size = 1 << head_size.trailing_zeros();
    let pairing = t.one_of(&PAIRINGS);
    let normed = t.within(0..3) > 0;
    let pairs = t.one_of(&[head_size / 2, head_size / 2, head_size / 4]);
    let turns: Vec<_> =
        (0..pairs).map(|pair| (TAU * f64::from(1 + pair % 3) / f64::from(PERIOD)) as f32).collect();
    let gains: Vec<_> = (0..head_size).map(|_| t.noise.between(2.5, 4.0)).collect();

    let caches = layer.caches(&mut model)?;
    let before_hadamard = |noise: &mut _| {
        let mut row = storable::nudged(storable::row(noise, &caches.coarsest));
        hadamard(&mut row, size as usize);
        row
    };
    let values = model.input_rows(width, |noise, _| before_hadamard(noise))?;
    let keys = model.input_rows(width, |noise, token| {
        let mut row = before_hadamard(noise);
        for head in row.chunks_mut(head_size as usize) {
            undo_rope(head, &turns, pairing, token % PERIOD);
            if normed {
                undo_norm(head, &gains);
            }
        }
        row
    })?;
    let queries = model.input_sized(width * layer.sharing, &[0.3, 0.03, 1.0])?;

    let frequencies = model.floats(pairs, &turns)?;
    let weight = Some(model.floats(head_size, &gains)?);
    let mut norm = |x| {
        if normed { model.push(Op::Norm { x, weight, size: head_size, eps: EPS }) } else { Ok(x) }
    };
    let queries = norm(queries)?;
    let keys = norm(keys)?;
    let mut turn = |x, last_position| {
        let x =
            model.push(Op::Rope(Rope { last_position, ..Rope::new(x, head_size, frequencies, pairing) }))?;
        model.push(Op::Hadamard { x, size })
    };
    let turned = turn(queries, None)?;
    let keys = turn(keys, None)?;
    let for_sinks = match (reach, layer.window, layer.sinks) {
        (Reach::Sinks, Some(window), Some(count)) => turn(queries, Some(window + count - 1))?,
        _ => turned,
    };
    let values = model.push(Op::Hadamard { x: values, size })?;
    let mixed = layer.attend(&mut model, &caches, [turned, for_sinks, keys, values])?;
    let restored = model.push(Op::Hadamard { x: mixed, size })?;
    model.read(restored)?;
    if t.within(0..4) == 0 {
        model.read_too(t.one_of(&[mixed, turned, keys, values]))?;
    }
    let mut pair = t.start(&model, Precision::Fast, Tolerance::CHAIN)?;
    pair.period = PERIOD;
    pair.converse(70, t.row_counts())
}
