//! What is not evaluated again.

use weftline_engine::{Error, Prompt, ReadoutRequest, Reply, Request};

use super::programs::{KINDS, Kind, PAGE_BYTES, tokens};
use super::rig::{Rig, Setup, greedy, lively};

/// The reply to `prompt`, which must be the one that it gets cold and alone.
fn checked(rig: &mut Rig, kind: Kind, prompt: Prompt) -> Reply {
    let request = |prompt| Request::new(prompt).settings(lively(5)).max_tokens(30).stop_tokens([3]);
    let cold = Setup::new(kind).start().reply(request(Prompt::new(prompt.ids()).cached(false))).unwrap();
    let before = rig.log().prefilled();
    let reply = rig.reply(request(prompt)).unwrap();
    assert_eq!(reply.ids, cold.ids);
    assert_eq!(rig.log().prefilled() - before, reply.usage.prompt_tokens - reply.usage.cached_tokens);
    reply
}

#[test]
fn each_turn_of_a_chat_evaluates_only_the_new_message() {
    for kind in KINDS {
        let mut rig = Setup::overlapping(kind).start();
        let mut history = Vec::new();
        for turn in 0..10 {
            // The last token of a reply was sampled but never consumed.
            let known = history.len().saturating_sub(1) as u32;
            history.extend(tokens(turn, 21));
            let reply = checked(&mut rig, kind, Prompt::new(history.clone()));
            assert_eq!(reply.usage.cached_tokens, known, "{kind:?}, turn {turn}");
            history.extend(reply.ids);
        }
    }
}

#[test]
fn a_template_that_rewrites_the_last_turn_costs_only_that_turn() {
    for kind in KINDS {
        let mut rig = Setup::overlapping(kind).start();
        let mut history = Vec::new();
        let mut boundaries = vec![0];
        for turn in 0..10 {
            let known = *boundaries.last().unwrap();
            history.extend(tokens(turn, 21));
            boundaries.push(history.len() as u32);
            // The prompt opens a thought, which the history then leaves out.
            let prompt = Prompt::new([&history[..], &[0, 0]].concat()).boundaries(boundaries.clone());
            assert_eq!(checked(&mut rig, kind, prompt).usage.cached_tokens, known, "{kind:?}, turn {turn}");
            history.extend([1, 2, 3]);
        }
    }
}

#[test]
fn a_reply_that_the_device_ran_past_is_continued_correctly() {
    let logits = |rig: &mut Rig, ids: &[u32]| {
        let task = rig.engine.readout(ReadoutRequest::new(ids, [ids.len() as u32 - 1])).unwrap();
        rig.finish(task).unwrap().logits
    };
    let request = || Request::new(tokens(1, 60)).settings(lively(5)).max_tokens(60);
    for (kind, overlaps, cut) in
        KINDS.into_iter().flat_map(|kind| (0..20).map(move |n| (kind, n < 10, n % 10)))
    {
        let mut setup = Setup::overlapping(kind);
        setup.device.overlaps = overlaps;
        let mut cancelled = setup.start();
        let generation = cancelled.engine.generate(request()).unwrap();
        cancelled.ticks(cut);
        generation.cancel_handle().cancel();
        let partial = cancelled.finish(generation.reply()).unwrap();
        // Like a stop string, a seventeenth stop token is noticed only by the host.
        let mut stopped = setup.start();
        let ended = stopped.reply(request().stop_tokens([23; 16].into_iter().chain([cut as u32]))).unwrap();

        for (mut rig, reply) in [(cancelled, partial), (stopped, ended)] {
            let ids = [tokens(1, 60), reply.ids, vec![1]].concat();
            assert_eq!(
                logits(&mut rig, &ids),
                logits(&mut Setup::new(kind).start(), &ids),
                "{kind:?}, {cut}"
            );
        }
    }
}

#[test]
fn later_questions_reuse_a_document() {
    for kind in KINDS {
        let mut rig = Setup::overlapping(kind).start();
        let mut ask = |first: u32| {
            let prompt = [tokens(1, 500), vec![first], tokens(2, 19)].concat();
            checked(&mut rig, kind, prompt.into()).usage.cached_tokens
        };
        // With no boundary given, the second question finds the checkpoint near the first prompt's end.
        let second = if kind == Kind::Dense { 500 } else { 520 - 64 };
        assert_eq!([ask(0), ask(1), ask(2)], [0, second, 500], "{kind:?}");
    }
}

#[test]
fn requests_that_arrive_together_evaluate_their_shared_prefix_once() {
    for kind in KINDS {
        let mut rig = Setup::overlapping(kind).start();
        let question = |first| greedy([tokens(1, 300), vec![first; 5]].concat(), 4);
        for generation in rig.engine.generate_all((0..10).map(question)).unwrap() {
            rig.finish(generation.reply()).unwrap();
        }
        assert_eq!(rig.log().prefilled(), 300 + 10 * 5, "{kind:?}");
    }
}

#[test]
fn a_snapshot_serves_many_requests_at_once_until_it_is_dropped() {
    for kind in KINDS {
        let mut rig = Setup::overlapping(kind).start_with(|builder| builder.cache_budget(0)).unwrap();
        let snapshot = rig.finish(rig.engine.snapshot(tokens(1, 205)).unwrap()).unwrap();
        let requests = (0..10).map(|first| ReadoutRequest::new(snapshot.extend(&[first, 1]), [206]));
        for (task, first) in rig.engine.readout_all(requests).unwrap().into_iter().zip(0..) {
            let mut cold = Setup::new(kind).start();
            let alone = cold.engine.readout(ReadoutRequest::new(snapshot.extend(&[first, 1]).ids(), [206]));
            assert_eq!(rig.finish(task).unwrap().logits, cold.finish(alone.unwrap()).unwrap().logits);
        }
        assert_eq!(rig.log().steps.last().unwrap().tokens(), 20);
        assert_eq!(checked(&mut rig, kind, snapshot.extend(&[7])).usage.cached_tokens, 205);
        assert!(rig.engine.stats().used_bytes >= 7 * PAGE_BYTES);
        drop(snapshot);
        rig.assert_no_leak();
    }
}

#[test]
fn a_readout_that_begins_inside_a_snapshot_evaluates_from_there_if_it_can() {
    for (kind, first) in KINDS.into_iter().flat_map(|kind| [(kind, 204), (kind, 192), (kind, 70)]) {
        let mut rig = Setup::overlapping(kind).start_with(|builder| builder.cache_budget(0)).unwrap();
        let snapshot = rig.finish(rig.engine.snapshot(tokens(1, 205)).unwrap()).unwrap();
        let prompt = snapshot.extend(&[7, 1]);
        let cold = Setup::new(kind).start().logits(prompt.ids(), [first, 206]);
        let task = rig.engine.readout(ReadoutRequest::new(prompt, [first, 206])).unwrap();
        assert_eq!(rig.finish(task).unwrap().logits, cold);
        assert_eq!(
            rig.log().prefilled() - 205,
            if kind == Kind::Dense { 207 - first } else { 207 },
            "{kind:?}"
        );
        assert_eq!(checked(&mut rig, kind, snapshot.extend(&[3])).usage.cached_tokens, 205);
        drop(snapshot);
        rig.assert_no_leak();
    }
}

#[test]
fn a_snapshot_must_be_extended_and_of_the_same_engine() {
    let setup = Setup::new(Kind::Dense).script(&[1]);
    let mut rig = setup.start();
    let snapshot = rig.finish(rig.engine.snapshot(vec![1, 2, 3]).unwrap()).unwrap();
    for ids in [vec![1, 2], vec![1, 2, 3], vec![1, 9, 3, 4]] {
        let refusal = rig.reply(greedy(Prompt::new(ids).snapshot(&snapshot), 1));
        assert_eq!(refusal, Err(Error::SnapshotMismatch { tokens: 3 }));
    }
    assert_eq!(setup.start().reply(greedy(snapshot.extend(&[4]), 1)), Err(Error::ForeignSnapshot));
}

#[test]
fn the_cache_keeps_to_its_budget_and_drops_the_least_recently_used() {
    let budget = 6 * PAGE_BYTES;
    let mut rig = Setup::new(Kind::Dense).script(&[1]).start_with(|b| b.cache_budget(budget)).unwrap();
    let mut cached = |first: u32| {
        let usage = rig.reply(greedy(vec![first; 64], 1)).unwrap().usage;
        assert!(rig.engine.stats().cached_bytes <= budget);
        usage.cached_tokens
    };
    // Two prompts fit, with the tree's own bytes.
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 63, 0, 63, 0]);
}
