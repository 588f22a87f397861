//! The rules of KV caches: page sizes, attention sinks, tiers and basis tables.

use weftline_kernels::CacheEncoding::{self, F16, F32, Q4_0, Q8_0};
use weftline_kernels::{
    Attention, Basis, BasisAttention, BasisOp, CachePolicy, KvCacheId, Op, Outputs, Pairing, RopeParams,
    Sinks, VisiblePositions,
};

use crate::assert_refused;
use crate::shapes::TestPlan;

/// A cache in a group of its own.
fn cache(
    test: &mut TestPlan,
    window: Option<u32>,
    heads: u32,
    size: u32,
    encoding: CacheEncoding,
) -> KvCacheId {
    let group = test.program.add_kv_cache_group(window).unwrap();
    test.program.add_kv_cache(group, heads, size, encoding).unwrap()
}

#[test]
fn a_page_has_room_for_codes_scales_and_table_rows() {
    let mut test = TestPlan::new();
    for (size, encoding, block, position_bytes) in [
        (64, Q8_0, 32, 12 * 34),
        (64, Q4_0, 32, 12 * 18),
        (80, Q8_0, 16, 30 * 18),
        (24, Q4_0, 8, 18 * 6),
        (64, CacheEncoding::Basis, 32, 12 * 18 + 4),
    ] {
        let id = cache(&mut test, None, 3, size, encoding);
        assert_eq!((test.program[id].block(), test.program[id].page_bytes()), (block, 32 * position_bytes));
    }
}

#[test]
fn sinks_need_a_causal_window_and_keep_the_first_page() {
    let mut test = TestPlan::new();
    let queries = test.input(32);
    let sink_queries = test.input(32);
    let narrow = test.input(16);
    let cache = cache(&mut test, Some(9), 1, 16, Q4_0);
    let global = self::cache(&mut test, None, 1, 16, F16);
    let sinks = |count, queries| Some(Sinks { count, queries });
    let valid = Attention::new(queries, cache, 1.0).with_window(Some(9)).with_sinks(sinks(32, sink_queries));
    for (attention, problem) in [
        (Attention { causal: false, ..valid }, "need a causal window"),
        (Attention { cache: global, ..valid }.with_window(None), "need a causal window"),
        (valid.clone().with_sinks(sinks(33, sink_queries)), "33 sinks"),
        (valid.clone().with_sinks(sinks(0, sink_queries)), "0 sinks"),
        (valid.clone().with_sinks(sinks(4, narrow)), "sinks' queries is 16"),
    ] {
        assert_refused(test.width(Op::Attention(attention)), problem);
    }
    let keeps = |test: &TestPlan| {
        test.program.kv_cache_groups().map(|(_, group)| group.keeps_first_page).collect::<Vec<_>>()
    };
    assert_eq!(keeps(&test), [false, false]);
    assert_eq!(Op::Attention(valid.clone()).inputs(), [queries, sink_queries]);
    assert_eq!(test.width(Op::Attention(valid)), Ok(32));
    assert_eq!(keeps(&test), [true, false]);
}

#[test]
fn a_cache_policy_splits_the_past_into_sinks_older_and_recent_positions() {
    let mut test = TestPlan::new();
    let sinks = Some(Sinks { count: 4, queries: test.input(16) });
    let older = Some(cache(&mut test, None, 1, 16, Q8_0));
    let full = CachePolicy::default();
    let sliding = CachePolicy { window: Some(8), ..full };
    let streaming = CachePolicy { sinks, ..sliding };
    let tiered = CachePolicy { older, ..streaming };
    for (policy, position, sinks, older, recent) in [
        (full, 20, 0..0, 0..0, 0..21),
        (sliding, 7, 0..0, 0..0, 0..8),
        (sliding, 20, 0..0, 0..0, 13..21),
        (streaming, 9, 0..2, 0..0, 2..10),
        (streaming, 20, 0..4, 0..0, 13..21),
        (tiered, 9, 0..2, 4..4, 2..10),
        (tiered, 20, 0..4, 4..13, 13..21),
    ] {
        assert_eq!(policy.visible(position, position + 1), VisiblePositions { sinks, older, recent });
    }
    assert_eq!(sliding.visible(20, 30).recent, 13..30);
    assert_eq!(streaming.older_lag(), 0);
    assert_eq!(tiered.older_lag(), 8);
}

#[test]
fn tiers_must_match() {
    let mut test = TestPlan::new();
    let queries = test.input(32);
    let from = cache(&mut test, Some(9), 2, 16, F16);
    let to = cache(&mut test, None, 2, 16, Q8_0);
    let valid = Attention::new(queries, from, 1.0).with_window(Some(8)).with_older(Some(to));
    for (heads, size, encoding, problem) in [
        (2, 16, F32, "not from F16 to F32"),
        (1, 16, Q4_0, "older heads is 1"),
        (2, 8, Q4_0, "older head is 8"),
    ] {
        let to = cache(&mut test, None, heads, size, encoding);
        assert_refused(test.width(Op::CacheAge { from, to, lag: 8 }), problem);
        assert_refused(test.width(Op::Attention(valid.clone().with_older(Some(to)))), problem);
    }
    let windowed = Some(cache(&mut test, Some(99), 2, 16, Q8_0));
    let aged = test.push(Op::CacheAge { from, to, lag: 8 });
    assert_eq!(test.program[test.plan].needed(Outputs::default()), [aged]);
    for (op, problem) in [
        (Op::CacheAge { from: to, to, lag: 8 }, "not from Q8_0 to Q8_0"),
        (Op::CacheAge { from, to, lag: 9 }, "below its group's window of 9"),
        (Op::CacheAge { from, to, lag: 0 }, "above 0"),
        (Op::Attention(valid.clone().with_older(windowed)), "cannot have a window"),
        (Op::Attention(valid.clone().with_window(Some(7))), "not the lag"),
        (Op::Attention(Attention { causal: false, ..valid }), "need a causal window"),
    ] {
        assert_refused(test.width(op), problem);
    }
    assert_eq!(test.width(Op::Attention(valid)), Ok(32));
}

#[test]
fn positions_age_before_they_are_read() {
    let mut test = TestPlan::new();
    let queries = test.input(32);
    let from = cache(&mut test, Some(9), 2, 16, F16);
    let [to, unread] = [Q8_0, Q4_0].map(|encoding| cache(&mut test, None, 2, 16, encoding));
    test.push(Op::Attention(Attention::new(queries, from, 1.0).with_window(Some(8)).with_older(Some(to))));
    for lag in [8, 7] {
        assert_refused(test.width(Op::CacheAge { from, to, lag }), "must come before the attention");
    }
    assert_eq!(test.width(Op::CacheAge { from, to: unread, lag: 8 }), Ok(0));
}

#[test]
fn a_basis_table_fits_its_index_and_its_cache() {
    let mut test = TestPlan::new();
    let x = test.input(16);
    let pair = test.input(2);
    let frequencies = test.weight(5, 1);
    let plain = cache(&mut test, None, 2, 8, Q4_0);
    let cache = cache(&mut test, None, 2, 8, CacheEncoding::Basis);
    let [state, table, short] = [11, 160, 144].map(|size| test.program.add_state(size).unwrap());
    let index = test.push(Op::Basis(BasisOp::Index { state, rows: 10 }));
    let basis = Basis { cache, table };
    let write = |index, basis| Op::Basis(BasisOp::Write { keys: x, values: x, index, basis });
    let attend = |basis, rotation| {
        Op::Basis(BasisOp::Attention(BasisAttention {
            queries: x,
            basis,
            scale: 1.0,
            window: None,
            rotation,
        }))
    };
    assert_eq!(test.program[test.plan].width(index), 2);
    assert_eq!([write(index, basis), attend(basis, None)].map(|op| test.width(op)), [Ok(0), Ok(16)]);
    let rotation = RopeParams { frequencies, pairing: Pairing::Halves, magnitude: 1.0 };
    for (op, problem) in [
        (Op::Basis(BasisOp::Index { state, rows: 11 }), "its state is 11, but should be 12"),
        (Op::Basis(BasisOp::Index { state, rows: 0 }), "number of rows"),
        (write(pair, basis), "does not come from a basis_index"),
        (write(index, Basis { cache, table: short }), "its state is 144, but should be 160"),
        (write(index, Basis { cache: plain, table }), "Q4_0, not Basis"),
        (attend(Basis { cache, table: state }, None), "11 is not a multiple of 16"),
        (attend(basis, Some(rotation)), "rotate 10 values of heads of 8"),
        (Op::CacheWrite { keys: x, values: x, cache }, "only the basis ops"),
        (Op::Attention(Attention::new(x, cache, 1.0)), "only the basis ops"),
    ] {
        assert_refused(test.width(op), problem);
    }
}
