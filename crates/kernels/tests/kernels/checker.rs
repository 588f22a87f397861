//! The checks of uploads, pools and steps.

use std::sync::Arc;

use weftline_kernels::{
    BlockCopy, Capacity, Checker, Format, Op, Phase, Pool, Program, Result, Sampling, Sequence, Step,
    StepInput,
};
use weftline_sampling::{Sampler, Settings};

use crate::assert_refused;

const VOCABULARY: u32 = 300;
const CAPACITY: Capacity = Capacity { tokens: 40, selected: 3, slots: 2, decode_steps: 4 };

/// A program whose logits are rows of its embedding table. The program has a KV cache group and a recurrent state.
fn program() -> Result<Arc<Program>> {
    let mut program = Program::new();
    let table = program.add_weight("table", Format::F16, VOCABULARY, VOCABULARY)?;
    let plan = program.add_plan();
    program.add_kv_cache_group(None)?;
    program.add_state(4)?;
    let x = program.push(plan, Op::Embed { table })?;
    let logits = program.push(plan, Op::Select { x })?;
    program.set_logits(plan, logits)?;
    program.push(plan, Op::Sample { logits })?;
    Ok(Arc::new(program))
}

fn start(top_k: u32, vocabulary: u32, stops: usize) -> Option<Sampling> {
    let mut settings = Settings::default();
    settings.top_k = top_k;
    Some(Sampling::Start {
        sampler: Arc::new(Sampler::new(settings, vocabulary, &[]).unwrap()),
        stop: vec![0; stops],
    })
}

/// A checker with its weights, two pages and two state slots, and a valid step that prefills 30 tokens and samples.
fn ready() -> (Checker, Step) {
    let program = program().unwrap();
    let mut checker = Checker::new(program.clone(), CAPACITY).unwrap();
    for (id, weight) in program.weights() {
        checker.upload(id, 0, weight.bytes() as usize).unwrap();
    }
    for (group, _) in program.kv_cache_groups() {
        checker.grown(Pool::Pages(group), 2);
    }
    checker.grown(Pool::StateSlots, 2);
    let mut sequence = Sequence::new(0, StepInput::Tokens { position: 0, ids: vec![299; 30] }, vec![vec![1]]);
    sequence.select = vec![29];
    sequence.sampling = start(256, VOCABULARY, 16);
    (checker, Step::new(program.plans().next().unwrap().0, vec![sequence]))
}

fn decode(prompt: &Step, decode_steps: u32) -> Step {
    let mut step = prompt.clone();
    let sequence = &mut step.sequences[0];
    sequence.input = StepInput::LastSampled;
    sequence.select = vec![0];
    sequence.sampling = Some(Sampling::Continue);
    step.decode_steps = decode_steps;
    step
}

#[test]
fn uploads_come_whole_and_in_order_before_any_step() {
    let program = program().unwrap();
    assert_refused(Checker::new(program.clone(), Capacity { slots: 0, ..CAPACITY }), "from 1 to 32768");
    let mut checker = Checker::new(program.clone(), CAPACITY).unwrap();
    let id = program.weights().next().unwrap().0;
    assert_refused(checker.upload(id, 0, 601), "not whole rows of `table`");
    assert_eq!(checker.upload(id, 0, 1200), Ok(2));
    assert_refused(checker.upload(id, 0, 600), "row 2 of `table` is due");
    assert_refused(checker.upload(id, 2, 299 * 600), "only 300 rows");
    assert_refused(checker.submit(&[]), "`table` has 2 of its 300 rows");
    assert_eq!(checker.upload(id, 2, 298 * 600), Ok(298));
    assert_eq!(checker.submit(&[]), Ok(vec![]));
}

#[test]
fn every_index_of_a_sequence_is_checked() {
    let (mut checker, valid) = ready();
    let mut refused = |problem, damage: fn(&mut Sequence)| {
        let mut step = valid.clone();
        damage(&mut step.sequences[0]);
        assert_refused(checker.submit(&[step]), problem);
    };
    refused("slot 2", |s| s.slot = 2);
    refused("state slot 2", |s| s.state_slot = 2);
    refused("no tokens", |s| s.input = StepInput::Tokens { position: 0, ids: vec![] });
    refused("token 300", |s| s.input = StepInput::Tokens { position: 0, ids: vec![300; 30] });
    refused("41 tokens", |s| s.input = StepInput::Tokens { position: 0, ids: vec![0; 41] });
    refused("cannot hold 33 tokens", |s| s.input = StepInput::Tokens { position: 3, ids: vec![0; 30] });
    refused("limit of 16777216", |s| s.input = StepInput::Tokens { position: u32::MAX, ids: vec![0] });
    refused("sampled no token", |s| s.input = StepInput::LastSampled);
    refused("block table", |s| s.block_tables.clear());
    refused("pool of 2", |s| s.block_tables[0].push(2));
    refused("out of order or range", |s| s.select = vec![30]);
    refused("out of order or range", |s| s.select = vec![29, 29]);
    refused("4 selected rows", |s| s.select = vec![0, 1, 2, 29]);
    refused("needs the last row", |s| s.select = vec![28]);
    refused("no sampler", |s| s.sampling = Some(Sampling::Continue));
    refused("no sampler for 300", |s| s.sampling = start(1, 299, 0));
    refused("not 257", |s| s.sampling = start(257, VOCABULARY, 0));
    refused("not 300", |s| s.sampling = start(0, VOCABULARY, 0));
    refused("16 stop tokens", |s| s.sampling = start(1, VOCABULARY, 17));
    assert_eq!(checker.submit(&[valid]), Ok(vec![30]));
}

#[test]
fn the_rest_of_a_step_is_checked() {
    let (mut checker, prompt) = ready();
    checker.submit(std::slice::from_ref(&prompt)).unwrap();
    let mut refused = |problem, damage: fn(&mut Step)| {
        let mut step = decode(&prompt, 2);
        damage(&mut step);
        assert_refused(checker.submit(&[step]), problem);
    };
    refused("0 decode steps", |step| step.decode_steps = 0);
    refused("5 decode steps", |step| step.decode_steps = 5);
    refused("cannot hold 33 tokens", |step| step.decode_steps = 3);
    refused("only plain decoding", |step| step.read_logits = true);
    refused("only plain decoding", |step| step.sequences[0].mask = Some([1].into()));
    refused("no hidden states", |step| step.read_hidden = true);
    refused("new sampler needs tokens", |step| step.sequences[0].sampling = start(1, VOCABULARY, 0));
    refused("slot 0 is out of range or used twice", |step| step.sequences.push(step.sequences[0].clone()));
    refused("state slot 0 is out of range or used twice", |step| {
        step.sequences.push(step.sequences[0].clone());
        step.sequences[1].slot = 1;
    });
    refused("pool of 2", |step| step.copies.push(BlockCopy { pool: Pool::StateSlots, from: 0, to: 2 }));
    refused("pool of 2", |step| step.copies.push(BlockCopy { pool: Pool::StateSlots, from: 1, to: 1 }));
}

#[test]
fn a_submission_is_admitted_whole_or_not_at_all() {
    let (mut checker, prompt) = ready();
    assert_refused(checker.submit(&[prompt.clone(), decode(&prompt, 3)]), "cannot hold");
    assert_refused(checker.submit(&[decode(&prompt, 1)]), "sampled no token");
    assert_eq!(
        checker.submit(&[prompt.clone(), decode(&prompt, 1), decode(&prompt, 1)]),
        Ok(vec![30, 31, 32])
    );
}

#[test]
fn a_sample_step_directly_follows_its_forward_step() {
    let (mut checker, whole) = ready();
    let mut forward = whole.clone();
    let mut sample = whole.clone();
    forward.phase = Phase::Forward;
    sample.phase = Phase::Sample;
    assert_refused(checker.submit(std::slice::from_ref(&forward)), "forward step cannot sample");
    forward.sequences[0].sampling = None;
    let mut other_slot = sample.clone();
    other_slot.sequences[0].slot = 1;
    for steps in [
        vec![sample.clone()],
        vec![forward.clone(), other_slot],
        vec![forward.clone(), whole.clone(), sample.clone()],
        vec![forward.clone(), sample.clone(), sample.clone()],
    ] {
        assert_refused(checker.submit(&steps), "must follow its forward step");
    }
    assert_eq!(checker.submit(&[forward]), Ok(vec![30]));
    assert_eq!(checker.submit(&[sample, decode(&whole, 2)]), Ok(vec![30, 32]));
}

#[test]
fn a_pool_shrinks_only_when_it_is_released() {
    let (mut checker, _) = ready();
    checker.grown(Pool::StateSlots, 1);
    assert_eq!(checker.size(Pool::StateSlots), 2);
    checker.released(Pool::StateSlots);
    assert_eq!(checker.size(Pool::StateSlots), 0);
}
