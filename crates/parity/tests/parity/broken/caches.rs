use weftline_kernels::{
    Attention, BasisOp, CacheEncoding, CachePolicy, KvCache, Op, Pool, Rope, Sequence, Sinks, Step, StepInput,
};

use super::{Fault, NONE, all_catch};

const WRONG: &str = "numbers are wrong";

/// The difference is a fraction of one quantization step, which a tolerance that allowed for rounding would miss.
#[test]
fn a_cache_that_rounds_more_finely_than_it_should() {
    let cache = |cache: &mut KvCache| cache.encoding = CacheEncoding::F16;
    all_catch(
        "cache_write/Q8_0 attention/causal/Q8_0 attention/deep/Q8_0 compact/Q8_0",
        WRONG,
        Fault { cache, ..NONE },
    );
    let cache = |cache: &mut KvCache| {
        if cache.encoding == CacheEncoding::Q4_0 {
            cache.encoding = CacheEncoding::Q8_0;
        }
    };
    all_catch("attention/windowed/Q4_0 tiered/Q4_0 compact/tiered/Q4_0", WRONG, Fault { cache, ..NONE });
}

#[test]
fn a_hadamard_transform_with_a_level_missing() {
    let op = |op: &mut Op| {
        if let Op::Hadamard { size: size @ 16.., .. } = op {
            *size /= 2;
        }
    };
    all_catch("hadamard compact/Q4_0", WRONG, Fault { op, ..NONE });
}

#[test]
fn a_last_position_that_is_off_by_one() {
    let op = |op: &mut Op| {
        if let Op::Rope(Rope { last_position: Some(last), .. }) = op {
            *last += 1;
        }
    };
    all_catch("rope/last_position compact/endless/F16", WRONG, Fault { op, ..NONE });
}

#[test]
fn a_sink_too_few_or_scored_with_the_wrong_queries() {
    let op = |op: &mut Op| {
        if let Op::Attention(Attention {
            policy: CachePolicy { sinks: Some(Sinks { count: count @ 2.., .. }), .. },
            ..
        }) = op
        {
            *count -= 1;
        }
    };
    all_catch("sinks/F32 sinks/chunked/Q8_0 far/sinks/Q4_0 tiered/Q4_0", WRONG, Fault { op, ..NONE });
    let op = |op: &mut Op| {
        if let Op::Attention(Attention { queries, policy: CachePolicy { sinks: Some(sinks), .. }, .. }) = op {
            sinks.queries = *queries;
        }
    };
    all_catch("sinks/F16 compact/endless/Q8_0", WRONG, Fault { op, ..NONE });
}

#[test]
fn positions_that_age_a_step_early_or_are_never_read() {
    let op = |op: &mut Op| match op {
        Op::CacheAge { lag: lag @ 2.., .. }
        | Op::Attention(Attention { policy: CachePolicy { window: Some(lag @ 2..), .. }, .. }) => *lag -= 1,
        _ => {}
    };
    all_catch("tiered/Q8_0 tiered/chunked/Q4_0", WRONG, Fault { op, ..NONE });
    let op = |op: &mut Op| {
        if let Op::Attention(attention) = op {
            attention.policy.older = None;
        }
    };
    all_catch("tiered/deep/Q4_0", WRONG, Fault { op, ..NONE });
}

#[test]
fn far_positions_that_wrap_or_sinks_read_from_a_freed_page() {
    let sequence = |sequence: &mut Sequence| {
        if let StepInput::Tokens { position, .. } = &mut sequence.input {
            *position %= 1 << 16;
        }
    };
    all_catch("far/windowed/F16", WRONG, Fault { sequence, ..NONE });
    let sequence = |sequence: &mut Sequence| {
        if sequence.block_tables[0].len() > 100 {
            sequence.block_tables[0][0] = sequence.block_tables[0][1];
        }
    };
    all_catch("far/sinks/F16", WRONG, Fault { sequence, ..NONE });
}

#[test]
fn a_basis_that_is_not_rotated_or_not_copied() {
    let op = |op: &mut Op| {
        if let Op::Basis(BasisOp::Attention(attention)) = op {
            attention.rotation = None;
        }
    };
    all_catch("basis/roomy", WRONG, Fault { op, ..NONE });
    let step = |step: &mut Step| step.copies.retain(|copy| copy.pool != Pool::StateSlots);
    all_catch("basis/roomy basis/full", WRONG, Fault { step, ..NONE });
}
