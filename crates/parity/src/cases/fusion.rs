//! Runs of ops that backends fuse. In a *tapped* run something else needs a value from the middle.

use weftline_kernels::{Activation, CacheEncoding, Format, Op, Precision};

use super::layers::{Heads, PAIRINGS};
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial};

/// One norm feeds three products of mixed formats.
pub fn projections(t: &mut Trial) -> Outcome {
    let (width, formats) = t.cycle(&[
        (512, [Format::Q4_K, Format::Q4_K, Format::Q6_K]),
        (576, [Format::Q8_0; 3]),
        (96, [Format::Q4_0, Format::F16, Format::Q5_1]),
        (70, [Format::F16, Format::BF16, Format::F32]),
        (2304, [Format::Q2_K, Format::IQ4_XS, Format::MXFP4]),
    ]);
    let mut model = t.model();
    let x = model.input_near_grid(width)?;
    // With one magnitude in each run of 32, the norm's result is as near to its int8 grid as its input.
    let weight: Vec<_> = (0..width).map(|at| (0.5 + (at / 32 % 7) as f32 / 6.0) * t.noise.sign()).collect();
    let weight = Some(model.floats(width, &weight)?);
    let normed = model.push(Op::Norm { x, weight, size: width, eps: 1e-5 })?;
    let outputs = t.cycle(&[[64, 32, 32], [37, 5, 18]]);
    let buffer = model.program.add_buffer(outputs.iter().sum::<u32>() + width, model.capacity.tokens)?;
    let mut results = Vec::new();
    for (format, outputs) in formats.into_iter().zip(outputs) {
        results.push(model.linear(normed, format, outputs, t.flip())?);
    }
    results.extend(t.cycle(&[None, None, Some(normed)]));
    let mut column = 0;
    for x in results {
        model.push(Op::Store { x, buffer, column })?;
        column += model.width(x);
    }
    let all = model.push(Op::Load { buffer })?;
    model.read(all)?;
    t.check_product(&model)
}

/// A product is added to a stream, which may be its own input and may be needed again.
pub fn residual(t: &mut Trial) -> Outcome {
    let (width, format) = t.cycle(&[(160, Format::Q8_0), (256, Format::Q5_K), (45, Format::F16)]);
    let mut model = t.model();
    let x = model.input_near_grid(width)?;
    let stream = if t.flip() { x } else { model.input(width)? };
    let product = model.linear(x, format, width, t.flip())?;
    let (a, b) = if t.flip() { (stream, product) } else { (product, stream) };
    let sum = model.push(Op::Add { a, b })?;
    let again = t.cycle(&[stream, product, sum, x]);
    let total = model.push(Op::Add { a: sum, b: again })?;
    model.read(total)?;
    model.read_too(sum)?;
    t.check_product(&model)
}

pub fn feed_forward(t: &mut Trial, tapped: bool) -> Outcome {
    let (width, inner, formats) = t.cycle(&[
        (96, 352, [Format::Q8_0; 3]),
        (256, 256, [Format::Q4_K, Format::Q4_K, Format::Q6_K]),
        (50, 77, [Format::F16; 3]),
        (64, 96, [Format::Q4_0, Format::Q5_0, Format::BF16]),
        (256, 160, [Format::Q3_K, Format::F32, Format::IQ4_NL]),
    ]);
    let mut model = t.model();
    let biased = t.within(0..3) == 0;
    let x = model.input(width)?;
    let normed = model.norm(x, width)?;
    let gate = model.linear(normed, formats[0], inner, biased)?;
    let up = model.linear(normed, formats[1], inner, biased)?;
    let activation = t.one_of(&[Activation::Silu, Activation::Gelu]);
    let gated = model.push(Op::Gate { gate, x: up, activation })?;
    let down = model.linear(gated, formats[2], width, biased)?;
    let sum = model.push(Op::Add { a: x, b: down })?;
    model.read(sum)?;
    if tapped {
        model.read_too(t.cycle(&[gate, normed, up, down, gated, x]))?;
    }
    for precision in t.precisions(t.cycle(&[Precision::Exact, Precision::Fast])) {
        t.check_rows(&model, precision, Tolerance::chain(precision, CacheEncoding::F32))?;
    }
    Ok(())
}

pub fn attention(t: &mut Trial, tapped: bool) -> Outcome {
    let (size, pairs, sharing) = t.cycle(&[(64, 32, 3), (128, 64, 2), (256, 32, 1), (24, 5, 7), (8, 4, 4)]);
    let cached = t.within(1..3);
    let pairing = t.one_of(&PAIRINGS);
    let normed = t.cycle(&[true, true, false]);
    let encoding = t.cycle(&[CacheEncoding::F16, CacheEncoding::F32]);
    let heads = Heads { size, cached, sharing, pairs, pairing, normed, window: None, encoding };
    let mut model = t.model();
    let queries = model.input(size * cached * sharing)?;
    let keys = model.input(size * cached)?;
    // Some models use their keys as values.
    let values = if tapped && t.flip() { keys } else { model.input(size * cached)? };
    let (mixed, turned) = heads.attend(&mut model, [queries, keys, values])?;
    model.read(mixed)?;
    if tapped {
        let before_rope = model.program[model.plan].op(turned).inputs()[0];
        model.read_too(t.cycle(&[turned, before_rope, turned, queries]))?;
    }
    t.start(&model, Precision::Fast, Tolerance::chain(Precision::Exact, encoding))?
        .converse(20, t.row_counts())
}
