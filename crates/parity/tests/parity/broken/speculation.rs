use weftline_kernels::{Output, Sampling, Sequence, StepInput};

use super::{Fault, NONE, all_catch};

#[test]
fn drafts_that_are_accepted_unseen() {
    let sequence = |sequence: &mut Sequence| sequence.verify = false;
    all_catch(
        "verify/acceptance verify/mixed verify/rollback verify/faults proposed/round",
        "it sampled",
        Fault { sequence, ..NONE },
    );
}

#[test]
fn a_verification_that_forgets_penalties_or_stop_tokens() {
    let sequence = |sequence: &mut Sequence| {
        if let (true, Some(Sampling::Start { sampler, .. })) = (sequence.verify, &mut sequence.sampling) {
            *sampler = sampler.for_drafts().into();
        }
    };
    all_catch("verify/mixed", "it sampled", Fault { sequence, ..NONE });
    let sequence = |sequence: &mut Sequence| {
        if let (true, Some(Sampling::Start { stop, .. })) = (sequence.verify, &mut sequence.sampling) {
            stop.clear();
        }
    };
    all_catch("verify/stops", "it sampled", Fault { sequence, ..NONE });
}

#[test]
fn a_full_acceptance_without_its_last_token() {
    let output =
        |output: &mut Output| output.sampled.iter_mut().for_each(|sampled| sampled.tokens.truncate(15));
    all_catch("verify/acceptance", "it sampled", Fault { output, ..NONE });
}

#[test]
fn draft_tokens_that_never_arrive() {
    let sequence = |sequence: &mut Sequence| {
        if let StepInput::Drafted { position, anchor, count, .. } = sequence.input {
            sequence.input = StepInput::Tokens { position, ids: vec![anchor; count as usize + 1] };
        }
    };
    all_catch("proposed/inputs", "it consumed", Fault { sequence, ..NONE });
    all_catch("proposed/round", "numbers are wrong", Fault { sequence, ..NONE });
}

#[test]
fn buffer_rows_that_are_ignored() {
    let sequence = |sequence: &mut Sequence| sequence.buffer_row = None;
    all_catch("buffer/rows", "numbers are wrong", Fault { sequence, ..NONE });
    all_catch("buffer/repeats proposed/round", "it sampled", Fault { sequence, ..NONE });
}

#[test]
fn a_scratch_slot_that_is_not_copied() {
    all_catch("proposed/round", "numbers are wrong", Fault { step: |step| step.copies.clear(), ..NONE });
}
