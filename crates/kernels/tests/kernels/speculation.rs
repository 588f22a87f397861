//! The checks of speculative decoding: draft tokens, their verification, and the buffers that plans share.

use std::sync::Arc;

use weftline_kernels::{
    Capacity, Checker, Format, Op, Phase, PlanId, Program, Result, Sampling, Sequence, Step, StepInput,
};
use weftline_sampling::{Sampler, Settings};

use crate::assert_refused;

/// Four plans that sample among 20 tokens. They read an embedding table of 20 rows, a table of 10 rows, a buffer of
/// 6 rows, and the table of 20 rows while storing to that buffer.
fn ready() -> Result<(Checker, [PlanId; 4])> {
    let mut program = Program::new();
    let table = program.add_weight("all", Format::F32, 20, 20)?;
    let small = program.add_weight("few", Format::F32, 20, 10)?;
    let buffer = program.add_buffer(20, 6)?;
    let plans = [(); 4].map(|()| program.add_plan());
    let inputs = [Op::Embed { table }, Op::Embed { table: small }, Op::Load { buffer }, Op::Embed { table }];
    for (plan, input) in plans.into_iter().zip(inputs) {
        let x = program.push(plan, input)?;
        if plan == plans[3] {
            program.push(plan, Op::Store { x, buffer, column: 0 })?;
        }
        let logits = program.push(plan, Op::Select { x })?;
        program.set_logits(plan, logits)?;
        program.push(plan, Op::Sample { logits })?;
    }
    let mut checker =
        Checker::new(Arc::new(program), Capacity { tokens: 40, selected: 40, slots: 2, decode_steps: 20 })?;
    checker.upload(table, 0, 1600)?;
    checker.upload(small, 0, 800)?;
    Ok((checker, plans))
}

/// A step of one sequence that selects every row and samples.
fn step(plan: PlanId, slot: u32, input: StepInput) -> Step {
    let sampler = Arc::new(Sampler::new(Settings::greedy(), 20, &[]).unwrap());
    let mut sequence = Sequence::new(slot, input.clone(), Vec::new());
    sequence.select = (0..input.tokens()).collect();
    sequence.sampling = Some(if input == StepInput::LastSampled {
        Sampling::Continue
    } else {
        Sampling::Start { sampler, stop: Vec::new() }
    });
    Step::new(plan, vec![sequence])
}

fn tokens(count: usize) -> StepInput {
    StepInput::Tokens { position: 5, ids: vec![1; count] }
}

fn with(mut step: Step, change: impl FnOnce(&mut Step)) -> Step {
    change(&mut step);
    step
}

#[test]
fn verifying_needs_every_row_and_sampling_without_a_mask() {
    let (mut checker, [plan, ..]) = ready().unwrap();
    let verify = |input| with(step(plan, 0, input), |step| step.sequences[0].verify = true);
    assert_eq!(
        checker.submit(&[verify(tokens(16)), step(plan, 0, StepInput::LastSampled)]),
        Ok(vec![21, 22])
    );
    assert_refused(checker.submit(&[verify(tokens(17))]), "at most 15 drafts, not 16");
    assert_refused(checker.submit(&[verify(StepInput::LastSampled)]), "no drafts to verify");
    let mut refused = |problem, damage: fn(&mut Sequence)| {
        assert_refused(
            checker.submit(&[with(verify(tokens(3)), |step| damage(&mut step.sequences[0]))]),
            problem,
        );
    };
    refused("every row selected", |s| s.select = vec![0, 2]);
    refused("needs sampling", |s| s.sampling = None);
    refused("without a mask", |s| s.mask = Some([1].into()));
    assert_refused(checker.submit(&in_two_phases(verify(tokens(3)))), "in a whole step");
}

/// `step` as a forward step and a sample step.
fn in_two_phases(step: Step) -> [Step; 2] {
    let mut forward = with(step.clone(), |step| step.phase = Phase::Forward);
    forward.sequences[0].sampling = None;
    forward.sequences[0].verify = false;
    [forward, with(step, |step| step.phase = Phase::Sample)]
}

#[test]
fn drafts_come_from_another_slot_that_sampled_enough() {
    let (mut checker, [plan, small, ..]) = ready().unwrap();
    let drafted =
        |plan, anchor, slot, count| step(plan, 0, StepInput::Drafted { position: 5, anchor, slot, count });
    let first = step(plan, 1, tokens(1));
    let more = with(step(plan, 1, StepInput::LastSampled), |step| step.decode_steps = 15);
    assert_refused(checker.submit(&[drafted(plan, 0, 1, 0)]), "slot 1 has not sampled");
    assert_eq!(checker.submit(&[first.clone(), more, drafted(plan, 19, 1, 15)]), Ok(vec![6, 21, 21]));
    for (step, problem) in [
        (drafted(plan, 20, 1, 1), "token 20"),
        (drafted(plan, 0, 1, 16), "at most 15 tokens"),
        (drafted(plan, 0, 2, 1), "slot 2 is out of range"),
        (drafted(plan, 0, 0, 1), "or in the step"),
        (
            with(drafted(plan, 0, 1, 1), |step| step.sequences.extend(first.sequences.clone())),
            "or in the step",
        ),
        (drafted(small, 0, 1, 1), "beyond the embedding table"),
        (with(drafted(plan, 0, 1, 1), |step| step.decode_steps = 2), "only plain decoding"),
        (
            with(drafted(plan, 0, 1, 1), |step| {
                step.sequences[0].input =
                    StepInput::Drafted { position: 0, anchor: 0, slot: 1, count: u32::MAX }
            }),
            "tokens exceed",
        ),
    ] {
        assert_refused(checker.submit(&[step]), problem);
    }
    assert_refused(checker.submit(&[first.clone(), drafted(plan, 0, 1, 2)]), "has not sampled 2");
    checker.submit(&in_two_phases(first)).unwrap();
    assert_refused(checker.submit(&[drafted(plan, 0, 1, 1)]), "has not sampled 1");
}

#[test]
fn no_step_reaches_beyond_a_buffer() {
    let (mut checker, [_, _, load, store]) = ready().unwrap();
    let from = |row, input| with(step(load, 0, input), |step| step.sequences[0].buffer_row = Some(row));
    let repeated =
        |decode_steps| with(from(1, StepInput::LastSampled), |step| step.decode_steps = decode_steps);
    let second = |first: Step, rows| {
        with(first, |first| first.sequences.extend(step(load, 1, tokens(rows)).sequences))
    };
    let valid = [step(store, 0, tokens(6)), second(from(4, tokens(2)), 4), repeated(5)];
    assert_eq!(checker.submit(&valid), Ok(vec![11, 9, 12]));
    assert_refused(checker.submit(&[step(store, 0, tokens(7))]), "7 rows cannot be stored in a buffer of 6");
    for step in [step(load, 0, tokens(7)), from(5, tokens(2)), second(from(0, tokens(2)), 5), repeated(6)] {
        assert_refused(checker.submit(&[step]), "row 6 cannot be loaded from a buffer of 6");
    }
    assert_refused(checker.submit(&[from(u32::MAX, tokens(2))]), "cannot be loaded");
}
