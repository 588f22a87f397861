//! Ops that treat each row alone and have no matrix.

use weftline_kernels::{Activation, Op, Pairing, PositionScale, Precision, Rope, Sequence, StepInput, Value};

use super::layers::frequencies;
use crate::model::Model;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial};

pub const ACTIVATIONS: [Activation; 4] =
    [Activation::Identity, Activation::Sigmoid, Activation::Silu, Activation::Gelu];

/// Rows of zeros, rows that epsilon dominates, and rows that overflow a naive `exp` or `tanh`.
const SIZES: &[f32] = &[1.0, 3.0, 1e-3, 1.0, 0.0, 20.0, 300.0];

fn check(t: &mut Trial, mut model: Model, op: Op, tolerance: Tolerance) -> Outcome {
    let result = model.push(op)?;
    model.read(result)?;
    t.check_rows(&model, Precision::Fast, tolerance)
}

fn with_input(t: &mut Trial, width: u32) -> Outcome<(Model, Value)> {
    let mut model = t.model();
    let x = model.input_sized(width, SIZES)?;
    Ok((model, x))
}

/// Any subset of the rows of a ragged batch, down to none.
pub fn select(t: &mut Trial) -> Outcome {
    let (mut model, x) = with_input(t, t.width())?;
    model.read(x)?;
    let mut pair = t.start(&model, Precision::Exact, Tolerance::EXACT)?;
    for kept_in_eight in [8, 4, 1, 0] {
        let sequences = (0..4).rev().map(|slot| {
            let rows = t.within(1..40);
            let mut sequence =
                Sequence::new(slot, StepInput::Tokens { position: 0, ids: pair.tokens(rows) }, vec![]);
            sequence.select = (0..rows).filter(|_| t.within(0..8) < kept_in_eight).collect();
            sequence
        });
        let sequences = sequences.collect();
        pair.check(&[pair.reading(sequences)])?;
    }
    Ok(())
}

fn norm(t: &mut Trial, size: u32, runs: u32) -> Outcome {
    let (mut model, x) = with_input(t, size * runs)?;
    let weight = model.vector_if(t.cycle(&[true, true, false]), size)?;
    let eps = t.one_of(&[1e-6, 1e-5, 1e-2]);
    check(t, model, Op::Norm { x, weight, size, eps }, Tolerance::FUNCTION)
}

pub fn norm_rows(t: &mut Trial) -> Outcome {
    norm(t, t.width(), 1)
}

pub fn norm_heads(t: &mut Trial) -> Outcome {
    let heads = t.within(2..10);
    norm(t, t.cycle(&[64, 5, 128, 8, 512, 72]), heads)
}

pub fn add(t: &mut Trial) -> Outcome {
    let (mut model, a) = with_input(t, t.width())?;
    let b = if t.cycle(&[false, false, true]) { a } else { model.input(t.width())? };
    check(t, model, Op::Add { a, b }, Tolerance::EXACT)
}

pub fn scale(t: &mut Trial) -> Outcome {
    let decode_steps = t.within(1..4);
    let (mut model, x) = with_input(t, t.width() * decode_steps)?;
    let weight = model.vector_if(t.cycle(&[true, true, false]), t.width())?;
    let factor = t.any(-50.0_f32..50.0);
    check(t, model, Op::Scale { x, factor, weight }, Tolerance::ARITHMETIC)
}

pub fn soft_cap(t: &mut Trial) -> Outcome {
    let (model, x) = with_input(t, t.width())?;
    check(t, model, Op::SoftCap { x, cap: t.cycle(&[30.0, 0.5, 50.0]) }, Tolerance::FUNCTION)
}

pub fn gate(t: &mut Trial, activation: Activation) -> Outcome {
    let (mut model, gate) = with_input(t, t.cycle(&[t.width(), t.width(), 1]))?;
    let x = model.input(t.width())?;
    check(t, model, Op::Gate { gate, x, activation }, Tolerance::FUNCTION)
}

pub fn slice(t: &mut Trial) -> Outcome {
    let start = t.cycle(&[3, 0, 64, 129]);
    let width = t.width();
    let rest = t.within(0..6);
    let (model, x) = with_input(t, start + width + rest)?;
    check(t, model, Op::Slice { x, start, width }, Tolerance::EXACT)
}

pub fn hadamard(t: &mut Trial) -> Outcome {
    let size = t.cycle(&[64, 8, 512, 16, 128, 32, 256]);
    let runs = t.within(1..10);
    let (model, x) = with_input(t, size * runs)?;
    check(t, model, Op::Hadamard { x, size }, Tolerance::FUNCTION)
}

pub fn rope(t: &mut Trial, pairing: Pairing, last_position: Option<u32>) -> Outcome {
    let (head_size, pairs) = t.cycle(&[(64, 32), (256, 32), (8, 4), (72, 7), (128, 64), (512, 256), (24, 1)]);
    let mut model = t.model();
    let x = model.input(head_size * t.within(1..6))?;
    let frequencies = frequencies(&mut model, pairs)?;
    let position_scale = t.flip().then(|| PositionScale { strength: 0.1, period: t.one_of(&[3, 41, 1000]) });
    let magnitude = t.one_of(&[1.0, 1.2]);
    let turned = model.push(Op::Rope(Rope {
        x,
        head_size,
        frequencies,
        pairing,
        magnitude,
        position_scale,
        last_position,
    }))?;
    model.read(turned)?;
    let mut pair = t.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let [one, few, some, many] = t.row_counts();
    for (rows, position) in [(one, 0), (few, 1), (many, 0), (one, 3000), (some, 2990), (few, 100_000)] {
        pair.tolerance = Tolerance::rotation((position + rows).min(last_position.unwrap_or(u32::MAX)));
        let mut step = pair.loose_rows(rows, position);
        if rows > 1 {
            let mut second = pair.loose_rows(1, position / 2).sequences.remove(0);
            second.slot = 1;
            step.sequences.push(second);
        }
        pair.check(&[step])?;
    }
    Ok(())
}
