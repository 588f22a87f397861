//! Whole plans, and the life of their pages and state slots.

use futures_lite::future::block_on;
use weftline_kernels::{BlockCopy, CacheEncoding, Pool, Precision, Step};

use super::layers::{Kind, hybrid, varied};
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial, require};

pub fn whole(t: &mut Trial, kind: Kind) -> Outcome {
    let encoding = t.cycle(&[CacheEncoding::F32, CacheEncoding::F16]);
    let model = varied(t, kind, encoding)?;
    for precision in t.precisions(t.cycle(&[Precision::Exact, Precision::Fast])) {
        t.start(&model, precision, Tolerance::chain(precision, encoding))?.converse(0, t.row_counts())?;
    }
    Ok(())
}

pub fn chunked_prefill(t: &mut Trial) -> Outcome {
    let model = hybrid(t)?;
    t.start(&model, Precision::Exact, Tolerance::CHAIN)?.cut_anywhere()
}

/// A sequence forks into memory that did not exist when it began, by way of a second copy.
pub fn copies_and_growth(t: &mut Trial) -> Outcome {
    let model = hybrid(t)?;
    let mut pair = t.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    let mut strands = pair.strands([64; 3])?;
    pair.advance(&mut strands, &[t.within(33..50), 9, 5])?;
    let size = t.within(20..300);
    let before = pair.runner.memory_in_use();
    let mut copies = Vec::new();
    for pool in pair.pools() {
        pair.reserve(pool, size)?;
        // Asking for less changes nothing.
        pair.reserve(pool, 1)?;
        let [source, fork, _] = &mut strands;
        let (from, to) = match pool {
            Pool::StateSlots => (source.state_slot, &mut fork.state_slot),
            Pool::Pages(group) => {
                let source = &source.pages[group.index()];
                let fork = &mut fork.pages[group.index()];
                fork[0] = source[0];
                (source[1], &mut fork[1])
            }
        };
        copies.extend([BlockCopy { pool, from, to: *to }, BlockCopy { pool, from: *to, to: size - 1 }]);
        *to = size - 1;
    }
    require!(pair.runner.memory_in_use() > before, "growing its pools took no memory");
    strands[1].length = strands[0].length;
    // The copies go alone, or ahead of a pass that overwrites their source.
    let sequences = if t.cycle(&[true, false]) { Vec::new() } else { vec![strands[0].feed(&pair.tokens(3))] };
    let mut step = pair.reading(sequences);
    step.copies = copies;
    pair.check(&[step])?;
    pair.advance(&mut strands, &[2, 7, 1])?;
    pair.advance(&mut strands, &[1, 1, 1])
}

/// Released pools give their memory back, and serve new sequences once they are reserved again.
pub fn release(t: &mut Trial) -> Outcome {
    let model = hybrid(t)?;
    let mut pair = t.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    for _ in 0..2 {
        let mut strands = pair.strands([64; 2])?;
        pair.advance(&mut strands, &[t.within(33..50), 5])?;
        pair.advance(&mut strands, &[1, 1])?;
        for pool in pair.pools() {
            let before = pair.runner.memory_in_use();
            pair.runner.release(pool);
            require!(pair.runner.memory_in_use() < before, "releasing {pool:?} freed no memory");
        }
    }
    Ok(())
}

/// Submissions take effect in the order of the calls, even if they are awaited backwards or never.
pub fn call_order(t: &mut Trial) -> Outcome {
    let model = hybrid(t)?;
    let mut pair = t.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    let [mut strand] = pair.strands([32])?;
    let ids = pair.tokens(9);
    let steps: Vec<Step> = ids.chunks(2).map(|ids| pair.reading(vec![strand.feed(ids)])).collect();
    let expected = pair.run_references(&steps)?.remove(0);
    let mut pending: Vec<_> = steps.chunks(1).map(|step| pair.runner.submit(step)).zip(&expected).collect();
    drop(pending.remove(1));
    for (pending, expected) in pending.into_iter().rev() {
        let found = block_on(pending)?;
        require!(found.len() == 1, "one step gave {} outputs", found.len());
        pair.compare(pair.plan, &found[0], &[expected])?;
    }
    Ok(())
}
