//! Named buffers, which pass rows from one plan to another.

use std::sync::Arc;

use futures_lite::future::block_on;
use weftline_kernels::{Error, Op, Precision, Sampling, Sequence, Step, StepInput};
use weftline_sampling::{Sampler, Settings};

use crate::harness::Harness;
use crate::test_round::{Outcome, TestRound, require};
use crate::tolerance::Tolerance;

/// One plan stores two values with a gap between them, and another loads the buffer.
pub fn store_load(test: &mut TestRound) -> Outcome {
    let first = test.width();
    let gap = test.within(0..4);
    let second = test.within(1..70);
    let mut model = test.model();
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

    let mut harness = test.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let [one, few, some, many] = test.row_counts();
    let untouched = harness.random_step(few, 0);
    harness.check(&[untouched])?;
    for (stored, loaded) in [(few, some), (many, one), (one, many)] {
        let mut store = harness.random_step(stored, 0);
        store.plan = storing;
        store.read_hidden = false;
        let load = harness.random_step(loaded, 0);
        harness.check(&[store, load])?;
    }
    Ok(())
}

/// Builds a sequence for each of `parts`, which gives the sequence's number of tokens and its first buffer row.
fn batch(harness: &mut Harness, parts: &[(u32, Option<u32>)]) -> Vec<Sequence> {
    let sequence = |(&(rows, buffer_row), slot)| {
        let mut sequence = harness.random_step(rows, 0).sequences.remove(0);
        sequence.slot = slot;
        sequence.buffer_row = buffer_row;
        sequence
    };
    parts.iter().zip(0..).map(sequence).collect()
}

/// Each sequence loads from its own first row, up to the last row of a buffer that has fewer or more rows than a
/// step. Some of those rows were stored by the same forward pass, and some by an earlier one.
pub fn rows(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    let width = test.width();
    let rows = test.cycle(&[37, 300, 200]);
    let x = model.input(width)?;
    let buffer = model.program.add_buffer(width, rows)?;
    model.push(Op::Store { x, buffer, column: 0 })?;
    let loaded = model.push(Op::Load { buffer })?;
    model.read(loaded)?;

    let mut harness = test.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let full = rows.min(model.capacity.tokens);
    for parts in [
        &[(full, None)][..],
        &[(1, Some(full - 1))],
        &[(3, Some(5)), (4, None), (1, Some(0)), (9, Some(rows - 9)), (2, None)],
        &[(1, Some(2)), (1, None), (1, Some(20))],
    ] {
        let sequences = batch(&mut harness, parts);
        harness.check(&[harness.step_with_outputs(sequences)])?;
    }
    let step = Step::new(harness.plan, batch(&mut harness, &[(2, Some(rows - 1))]));
    let result = block_on(harness.runner.submit(&[step])).map(drop);
    require!(matches!(result, Err(Error::Step(_))), "a load beyond the buffer gave {result:?}");
    Ok(())
}

/// Each pass of a multi-step decode loads the next row, which shows in the token that the pass samples.
pub fn decode_steps(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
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

    let mut harness = test.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let sampler = Arc::new(Sampler::new(Settings::greedy(), vocabulary, &[])?);
    let mut steps = vec![Step::new(storing, batch(&mut harness, &[(rows, None)]))];
    for firsts in [&[Some(test.within(1..9))][..], &[Some(rows - 8), None, Some(0)]] {
        let mut sequences = batch(&mut harness, &firsts.iter().map(|&first| (1, first)).collect::<Vec<_>>());
        let start = Sampling::Start { sampler: sampler.clone(), stop: Vec::new() };
        for sequence in &mut sequences {
            sequence.sampling = Some(start.clone());
        }
        steps.push(Step::new(harness.plan, sequences.clone()));
        for sequence in &mut sequences {
            sequence.input = StepInput::LastSampled;
            sequence.sampling = Some(Sampling::Continue);
        }
        // The second step starts from the same buffer row as the first.
        for decode_steps in [8, 3] {
            let mut step = Step::new(harness.plan, sequences.clone());
            step.decode_steps = decode_steps;
            steps.push(step);
        }
    }
    harness.check(&steps).map(drop)
}
