//! Calls that break the rules of the backend interface must return errors, and must change nothing.

use std::sync::Arc;

use futures_lite::future::block_on;
use weftline_kernels::{BlockCopy, Error, Phase, Pool, Precision, Sampling, Step, StepInput};

use super::layers::hybrid;
use crate::test_round::{Outcome, TestRound, require};
use crate::tolerance::Tolerance;

type Damage = fn(&mut Step);

const DAMAGES: &[(&str, Damage)] = &[
    ("a token beyond the table", |step| {
        step.sequences[0].input = StepInput::Tokens { position: 0, ids: vec![1 << 20] }
    }),
    ("no tokens", |step| step.sequences[0].input = StepInput::Tokens { position: 0, ids: Vec::new() }),
    ("too many rows", |step| step.sequences[0].input = StepInput::Tokens { position: 0, ids: vec![0; 1000] }),
    ("too few pages", |step| step.sequences[0].input = StepInput::Tokens { position: 32, ids: vec![0] }),
    ("a token that was never sampled", |step| step.sequences[0].input = StepInput::LastSampled),
    ("a page beyond the pool", |step| step.sequences[0].block_tables[0][0] = 1 << 20),
    ("no block table", |step| step.sequences[0].block_tables.clear()),
    ("a state slot beyond the pool", |step| step.sequences[0].state_slot = 1 << 20),
    ("a slot beyond the capacity", |step| step.sequences[0].slot = 1000),
    ("one slot twice", |step| step.sequences.push(step.sequences[0].clone())),
    ("a selected row that is not there", |step| step.sequences[0].select = vec![1]),
    ("sampling without a sampler", |step| step.sequences[0].sampling = Some(Sampling::Continue)),
    ("drafts to verify but no sampling", |step| step.sequences[0].verify = true),
    ("drafts from a slot that has not sampled", |step| {
        let slot = (step.sequences[0].slot + 1) % 2;
        step.sequences[0].input = StepInput::Drafted { position: 0, anchor: 0, slot, count: 1 }
    }),
    ("multi-step decode of a prompt", |step| step.decode_steps = 2),
    ("a sample step with no forward step", |step| step.phase = Phase::Sample),
    ("a copy beyond the pool", |step| {
        step.copies.push(BlockCopy { pool: Pool::StateSlots, from: 0, to: 1 << 20 })
    }),
];

pub fn steps(test: &mut TestRound) -> Outcome {
    let model = hybrid(test)?;
    let mut harness = test.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    let mut seqs = harness.new_sequences([32])?;
    harness.advance(&mut seqs, &[5])?;
    // If this valid step ran ahead of an invalid one in the same submission, the state would be wrong afterwards.
    let valid = harness.step_with_outputs(vec![seqs[0].clone().feed(&[7])]);
    for (what, damage) in DAMAGES {
        let mut step = valid.clone();
        damage(&mut step);
        let result = block_on(harness.runner.submit(&[valid.clone(), step])).map(drop);
        require!(matches!(result, Err(Error::Step(_))), "a step with {what} gave {result:?}");
    }
    let mut other = model.program.clone();
    let mut foreign = valid;
    foreign.plan = other.add_plan();
    let pages = Pool::Pages(other.add_kv_cache_group(None)?);
    for (what, result) in [
        (
            "running another program's plan",
            block_on(harness.runner.submit(std::slice::from_ref(&foreign))).map(drop),
        ),
        ("explaining another program's plan", harness.runner.explain(&foreign).map(drop)),
        ("growing another program's pool", block_on(harness.runner.reserve(pages, 1))),
    ] {
        require!(matches!(result, Err(Error::Step(_))), "{what} gave {result:?}");
    }
    for pool in harness.pools() {
        let Some(beyond) = harness.runner.limit(pool).checked_add(1) else {
            continue;
        };
        require!(block_on(harness.runner.reserve(pool, beyond)).is_err(), "{pool:?} grew beyond its limit");
    }
    harness.advance(&mut seqs, &[2])
}

pub fn uploads(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    let x = model.input(7)?;
    model.read(x)?;
    let step = test.start(&model, Precision::Exact, Tolerance::EXACT)?.random_step(1, 0);
    let mut runner =
        test.backend.compile(Arc::new(model.program.clone()), model.capacity, Precision::Exact)?;
    for ((id, weight), bytes) in model.program.weights().zip(&model.weights) {
        let row = &bytes[..weight.row_bytes()];
        for (what, result) in [
            ("a step before the weights", block_on(runner.submit(std::slice::from_ref(&step))).map(drop)),
            ("part of a row", block_on(runner.upload(id, 0, &row[1..]))),
            ("a row out of order", block_on(runner.upload(id, 1, row))),
            ("a row too many", block_on(runner.upload(id, 0, &[bytes, row].concat()))),
        ] {
            require!(matches!(result, Err(Error::Step(_))), "{what} gave {result:?}");
        }
        block_on(runner.upload(id, 0, bytes))?;
    }
    Ok(block_on(runner.submit(&[step])).map(drop)?)
}
