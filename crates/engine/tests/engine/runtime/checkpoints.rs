//! Real architectures through the engine, against the answers of `transformers`.

use weftline_engine::ReadoutRequest;

use super::tiny::{Tiny, error};
use crate::models_support::Answers;

#[test]
fn a_readout_that_continues_from_the_cache_gives_the_expected_answers() {
    for name in
        ["llama", "deepseek2", "gemma3", "gemma4", "inkling2_loop", "lfm2", "nemotron_h_moe", "qwen35"]
    {
        let mut rig = Tiny::new(name).start();
        let expected = Answers::of(name);
        let mut found = Answers { logits: vec![], hidden: vec![], ..expected.clone() };
        let mut known = 0;
        for &at in &expected.positions {
            let task = rig.engine.readout(ReadoutRequest::new(&expected.ids[..], [at])).unwrap();
            let readout = rig.finish(task).unwrap();
            assert_eq!(readout.usage.cached_tokens, known, "{name}");
            found.logits.extend(readout.logits);
            found.hidden.extend(readout.hidden);
            known = at + 1;
        }
        let error = found.error(&expected);
        assert!(error < 1e-4, "{name} is off by {error}");
    }
}

#[test]
fn a_snapshot_keeps_its_state_for_each_request_that_extends_it() {
    for name in ["deepseek2", "inkling2", "inkling2_loop", "nemotron_h"] {
        let mut rig = Tiny::new(name).start();
        let expected = Answers::of(name);
        let last = *expected.positions.last().unwrap();
        let (shared, rest) = expected.ids.split_at(45);
        let snapshot = rig.finish(rig.engine.snapshot(shared.to_vec()).unwrap()).unwrap();
        let other: Vec<u32> = rest.iter().rev().copied().collect();
        let requests = [&other[..], rest].map(|ids| ReadoutRequest::new(snapshot.extend(ids), [last]));
        let mut tasks = rig.engine.readout_all(requests).unwrap();
        let readout = rig.finish(tasks.pop().unwrap()).unwrap();
        assert_eq!(readout.usage.cached_tokens, 45, "{name}");
        let error = error(&readout.logits, &expected.logits[expected.logits.len() - 1..]);
        assert!(error < 1e-4, "{name} is off by {error}");
    }
}
