//! Several models on one device, within one memory budget.

use futures_lite::future::{block_on, poll_once};
use weftline_engine::{Engine, Error, MemoryBudget, Request};

use super::programs::{KINDS, Kind, PAGE_BYTES, VOCABULARY, program, tokens};
use super::rig::{Rig, Setup, greedy, lively};

/// The weights and working memory of one model.
fn fixed_bytes(setup: &Setup) -> u64 {
    let (program, plan) = program(setup.kind, VOCABULARY);
    let estimate = Engine::builder(program, plan, setup.context, &setup.device).estimate();
    estimate.weights + estimate.working
}

/// Two models with a context of 10 pages, in a budget that has `pool_bytes` for both of their KV caches.
fn two_models(setup: &Setup, pool_bytes: u64) -> (MemoryBudget, [Rig; 2]) {
    let budget = MemoryBudget::new(Some(2 * fixed_bytes(setup) + pool_bytes));
    let start = || setup.start_with(|builder| builder.context(320).memory_budget(&budget)).unwrap();
    let rigs = [start(), start()];
    (budget, rigs)
}

/// Runs both loops until `future` is ready. The pools must stay within `pool_bytes` throughout.
fn finish<T>(rigs: &mut [Rig; 2], pool_bytes: u64, future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    for _ in 0..100_000 {
        if let Some(result) = block_on(poll_once(&mut future)) {
            return result;
        }
        for index in 0..2 {
            rigs[index].tick();
            assert!(rigs.iter().map(|rig| rig.engine.stats().pool_bytes).sum::<u64>() <= pool_bytes);
        }
    }
    panic!("the engines are stuck");
}

#[test]
fn an_idle_model_releases_its_pools_only_when_another_needs_them() {
    let setup = Setup::overlapping(Kind::Dense);
    for (pages, keeps_its_cache) in [(200, true), (12, false)] {
        let (_, mut rigs) = two_models(&setup, pages * PAGE_BYTES);
        let mut cached_tokens = 0;
        for index in [0, 1, 0] {
            let generation = rigs[index].engine.generate(greedy(tokens(1, 300), 5)).unwrap();
            let reply = finish(&mut rigs, pages * PAGE_BYTES, generation.reply()).unwrap();
            cached_tokens = reply.usage.cached_tokens;
        }
        assert_eq!(cached_tokens, if keeps_its_cache { 299 } else { 0 });
        assert_eq!(rigs[1].engine.stats().pool_bytes > 0, keeps_its_cache);
    }
}

#[test]
fn busy_models_take_turns_when_only_one_sequence_fits_and_change_no_token() {
    for setup in KINDS.into_iter().flat_map(|kind| [Setup::new(kind), Setup::overlapping(kind)]) {
        let (program, plan) = program(setup.kind, VOCABULARY);
        let one_sequence = Engine::builder(program, plan, 320, &setup.device).estimate().sequence;
        let (_, mut rigs) = two_models(&setup, one_sequence);

        let request = |seed| Request::new(tokens(seed, 40)).settings(lively(seed)).max_tokens(200);
        let snapshot = rigs[0].engine.snapshot(tokens(0, 30)).unwrap();
        let _snapshot = finish(&mut rigs, one_sequence, snapshot).unwrap();
        let generations =
            [0, 1, 2, 3].map(|seed| rigs[seed as usize % 2].engine.generate(request(seed)).unwrap());
        for (seed, generation) in (0..).zip(generations) {
            let reply = finish(&mut rigs, one_sequence, generation.reply()).unwrap();
            assert_eq!(reply.ids, setup.start().reply(request(seed)).unwrap().ids, "{setup:?}");
        }
    }
}

#[test]
fn a_reader_who_stops_does_not_block_another_model() {
    let pool_bytes = 10 * PAGE_BYTES;
    let (_, mut rigs) = two_models(&Setup::new(Kind::Dense), pool_bytes);
    let unread =
        [0, 1].map(|index| rigs[index].engine.generate(greedy(tokens(1, 250), 50).buffer(4)).unwrap());
    for generation in unread.into_iter().rev() {
        assert_eq!(finish(&mut rigs, pool_bytes, generation.reply()).unwrap().ids.len(), 50);
    }
}

#[test]
fn a_model_that_loads_takes_the_room_of_a_kv_cache_and_returns_it_when_dropped() {
    let setup = Setup::new(Kind::Dense);
    let fixed = fixed_bytes(&setup);
    let budget = MemoryBudget::new(Some(2 * fixed + 4 * PAGE_BYTES));
    let mut first = setup.start_with(|builder| builder.context(320).memory_budget(&budget)).unwrap();
    first.reply(greedy(tokens(1, 300), 1)).unwrap();
    assert_eq!(budget.available(), Some(fixed + 4 * PAGE_BYTES));

    let (program, plan) = program(setup.kind, VOCABULARY);
    let mut second = Engine::builder(program, plan, 128, &setup.device).memory_budget(&budget);
    first.finish(second.reserve_memory());
    assert_eq!((first.engine.stats().pool_bytes, budget.available()), (0, Some(4 * PAGE_BYTES)));
    assert!(matches!(first.reply(greedy(tokens(2, 300), 1)), Err(Error::OutOfMemory { .. })));

    drop(second);
    assert_eq!(first.reply(greedy(tokens(2, 300), 1)).unwrap().ids.len(), 1);
}

#[test]
fn a_new_reading_counts_the_loaded_models_as_used() {
    let setup = Setup::new(Kind::Dense);
    let budget = MemoryBudget::new(None);
    let mut rig = setup.start_with(|builder| builder.memory_budget(&budget)).unwrap();
    rig.reply(greedy(tokens(1, 10), 1)).unwrap();
    assert_eq!(budget.available(), None);
    budget.update(Some(1000));
    assert_eq!(budget.available(), Some(1000 + rig.engine.stats().pool_bytes));
}
