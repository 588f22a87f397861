//! Rows that pass from one plan to another.

use std::sync::Arc;

use futures_lite::future::block_on;
use weftline_kernels::{Error, Op, Precision, Sampling, Sequence, Step, StepInput};
use weftline_sampling::{Sampler, Settings};

use crate::pair::Pair;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial, require};

/// One plan stores two values with a gap between them, and another loads the buffer.
pub fn store_load(t: &mut Trial) -> Outcome {
    let first = t.width();
    let gap = t.within(0..4);
    let second = t.within(1..70);
    let mut model = t.model();
    let a = model.input(first)?;
    let b = model.input(second)?;
    let buffer = model.program.add_buffer(first + gap + second, model.capacity.tokens)?;
    model.push(Op::Store { x: a, buffer, column: 0 })?;
    model.push(Op::Store { x: b, buffer, column: first + gap })?;
    let storing = model.next_plan();
    let loaded = model.push(Op::Load { buffer })?;
    // What was loaded must not change when the buffer does.
    let doubled = model.push(Op::Add { a: loaded, b: loaded })?;
    model.push(Op::Store { x: doubled, buffer, column: 0 })?;
    model.read(loaded)?;

    let mut pair = t.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let [one, few, some, many] = t.row_counts();
    let untouched = pair.loose_rows(few, 0);
    pair.check(&[untouched])?;
    for (stored, loaded) in [(few, some), (many, one), (one, many)] {
        let mut store = pair.loose_rows(stored, 0);
        store.plan = storing;
        store.read_hidden = false;
        let load = pair.loose_rows(loaded, 0);
        pair.check(&[store, load])?;
    }
    Ok(())
}

/// A sequence for each of `parts`, which are its number of rows and its row of the buffers.
fn batch(pair: &mut Pair, parts: &[(u32, Option<u32>)]) -> Vec<Sequence> {
    let sequence = |(&(rows, buffer_row), slot)| {
        let mut sequence = pair.loose_rows(rows, 0).sequences.remove(0);
        sequence.slot = slot;
        sequence.buffer_row = buffer_row;
        sequence
    };
    parts.iter().zip(0..).map(sequence).collect()
}

/// Each sequence loads from a row of its own choice, up to the last of a buffer with fewer or more rows than a
/// step. Some of those rows the same pass has stored, and some an earlier one.
pub fn rows(t: &mut Trial) -> Outcome {
    let mut model = t.model();
    let width = t.width();
    let rows = t.cycle(&[37, 300, 200]);
    let x = model.input(width)?;
    let buffer = model.program.add_buffer(width, rows)?;
    model.push(Op::Store { x, buffer, column: 0 })?;
    let loaded = model.push(Op::Load { buffer })?;
    model.read(loaded)?;

    let mut pair = t.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let full = rows.min(model.capacity.tokens);
    for parts in [
        &[(full, None)][..],
        &[(1, Some(full - 1))],
        &[(3, Some(5)), (4, None), (1, Some(0)), (9, Some(rows - 9)), (2, None)],
        &[(1, Some(2)), (1, None), (1, Some(20))],
    ] {
        let sequences = batch(&mut pair, parts);
        pair.check(&[pair.reading(sequences)])?;
    }
    let step = Step::new(pair.plan, batch(&mut pair, &[(2, Some(rows - 1))]));
    let result = block_on(pair.runner.submit(&[step])).map(drop);
    require!(matches!(result, Err(Error::Step(_))), "a load beyond the buffer gave {result:?}");
    Ok(())
}

/// Each repeat loads the next row, which shows in what it draws.
pub fn decode_steps(t: &mut Trial) -> Outcome {
    let mut model = t.model();
    let vocabulary = 19;
    let rows = 24;
    let x = model.input(vocabulary)?;
    let buffer = model.program.add_buffer(vocabulary, rows)?;
    model.push(Op::Store { x, buffer, column: 0 })?;
    let storing = model.next_plan();
    let a = model.push(Op::Load { buffer })?;
    let b = model.input_sized(vocabulary, &[0.3])?;
    let x = model.push(Op::Add { a, b })?;
    let logits = model.push(Op::Select { x })?;
    model.sample(logits)?;

    let mut pair = t.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let sampler = Arc::new(Sampler::new(Settings::greedy(), vocabulary, &[])?);
    let mut steps = vec![Step::new(storing, batch(&mut pair, &[(rows, None)]))];
    for firsts in [&[Some(t.within(1..9))][..], &[Some(rows - 8), None, Some(0)]] {
        let mut sequences = batch(&mut pair, &firsts.iter().map(|&first| (1, first)).collect::<Vec<_>>());
        let start = Sampling::Start { sampler: sampler.clone(), stop: Vec::new() };
        sequences.iter_mut().for_each(|sequence| sequence.sampling = Some(start.clone()));
        steps.push(Step::new(pair.plan, sequences.clone()));
        for sequence in &mut sequences {
            sequence.input = StepInput::LastSampled;
            sequence.sampling = Some(Sampling::Continue);
        }
        // The second of these starts from the same row as the first.
        for decode_steps in [8, 3] {
            let mut step = Step::new(pair.plan, sequences.clone());
            step.decode_steps = decode_steps;
            steps.push(step);
        }
    }
    pair.check(&steps).map(drop)
}
