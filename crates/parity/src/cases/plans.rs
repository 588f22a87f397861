//! Whole plans, and the allocation, copying and release of their KV cache pages and state slots.

use futures_lite::future::block_on;
use weftline_kernels::{BlockCopy, CacheEncoding, Pool, Precision, Step};

use super::layers::{ModelKind, hybrid, varied};
use crate::test_round::{Outcome, TestRound, require};
use crate::tolerance::Tolerance;

pub fn whole(test: &mut TestRound, kind: ModelKind) -> Outcome {
    let encoding = test.cycle(&[CacheEncoding::F32, CacheEncoding::F16]);
    let model = varied(test, kind, encoding)?;
    for precision in test.precisions(test.cycle(&[Precision::Exact, Precision::Fast])) {
        test.start(&model, precision, Tolerance::chain(precision, encoding))?
            .check_mixed_batches(0, test.row_counts())?;
    }
    Ok(())
}

pub fn chunked_prefill(test: &mut TestRound) -> Outcome {
    let model = hybrid(test)?;
    test.start(&model, Precision::Exact, Tolerance::CHAIN)?.check_chunked_prefill()
}

/// A sequence is forked, through two chained copies, into memory that did not exist when the sequence began.
pub fn copies_and_growth(test: &mut TestRound) -> Outcome {
    let model = hybrid(test)?;
    let mut harness = test.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    let mut seqs = harness.new_sequences([64; 3])?;
    harness.advance(&mut seqs, &[test.within(33..50), 9, 5])?;
    let size = test.within(20..300);
    let before = harness.runner.memory_in_use();
    let mut copies = Vec::new();
    for pool in harness.pools() {
        harness.reserve(pool, size)?;
        // Asking for less changes nothing.
        harness.reserve(pool, 1)?;
        let [source, fork, _] = &mut seqs;
        let (from, to) = match pool {
            Pool::StateSlots => (source.state_slot, &mut fork.state_slot),
            Pool::Pages(group) => {
                let source = &source.block_tables[group.index()];
                let fork = &mut fork.block_tables[group.index()];
                fork[0] = source[0];
                (source[1], &mut fork[1])
            }
        };
        copies.extend([BlockCopy { pool, from, to: *to }, BlockCopy { pool, from: *to, to: size - 1 }]);
        *to = size - 1;
    }
    require!(harness.runner.memory_in_use() > before, "growing its pools took no memory");
    seqs[1].length = seqs[0].length;
    // The copies run either alone, or ahead of a forward pass that overwrites their source.
    let sequences =
        if test.cycle(&[true, false]) { Vec::new() } else { vec![seqs[0].feed(&harness.tokens(3))] };
    let mut step = harness.step_with_outputs(sequences);
    step.copies = copies;
    harness.check(&[step])?;
    harness.advance(&mut seqs, &[2, 7, 1])?;
    harness.advance(&mut seqs, &[1, 1, 1])
}

/// Released pools give their memory back, and serve new sequences once they are reserved again.
pub fn release(test: &mut TestRound) -> Outcome {
    let model = hybrid(test)?;
    let mut harness = test.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    for _ in 0..2 {
        let mut seqs = harness.new_sequences([64; 2])?;
        harness.advance(&mut seqs, &[test.within(33..50), 5])?;
        harness.advance(&mut seqs, &[1, 1])?;
        for pool in harness.pools() {
            let before = harness.runner.memory_in_use();
            harness.runner.release(pool);
            require!(harness.runner.memory_in_use() < before, "releasing {pool:?} freed no memory");
        }
    }
    Ok(())
}

/// Submissions take effect in the order of the calls, even if they are awaited backwards or never.
pub fn call_order(test: &mut TestRound) -> Outcome {
    let model = hybrid(test)?;
    let mut harness = test.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    let [mut seq] = harness.new_sequences([32])?;
    let ids = harness.tokens(9);
    let steps: Vec<Step> = ids.chunks(2).map(|ids| harness.step_with_outputs(vec![seq.feed(ids)])).collect();
    let expected = harness.run_references(&steps)?.remove(0);
    let mut pending: Vec<_> =
        steps.chunks(1).map(|step| harness.runner.submit(step)).zip(&expected).collect();
    drop(pending.remove(1));
    for (pending, expected) in pending.into_iter().rev() {
        let found = block_on(pending)?;
        require!(found.len() == 1, "one step gave {} outputs", found.len());
        harness.compare(harness.plan, &found[0], &[expected])?;
    }
    Ok(())
}
