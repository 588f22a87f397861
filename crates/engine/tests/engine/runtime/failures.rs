//! Refusals, faults and lost devices.

use weftline_engine::{Error, Event, Finish, Prompt, ReadoutRequest, Request};
use weftline_kernels as kernels;
use weftline_sampling::Settings;

use super::programs::{Kind, tokens};
use super::rig::{Setup, greedy};
use super::script::NAN;

#[test]
fn the_context_refuses_a_long_prompt_and_ends_a_long_reply() {
    let mut rig =
        Setup::overlapping(Kind::Dense).script(&[1]).start_with(|builder| builder.context(64)).unwrap();
    let refusal = rig.engine.generate(Request::new(tokens(1, 65))).unwrap_err();
    assert_eq!(refusal, Error::PromptTooLong { tokens: 65, context: 64 });
    for (prompt, generated) in [(60, 4), (63, 1), (64, 0)] {
        let reply = rig.reply(Request::new(tokens(1, prompt))).unwrap();
        assert_eq!((reply.ids.len(), reply.finish), (generated, Finish::Length));
    }
    assert_eq!(rig.reply(greedy(tokens(2, 9), 0)).unwrap().ids, [0_u32; 0]);
}

#[test]
fn bad_requests_are_refused_before_any_step() {
    let mut rig = Setup::new(Kind::Dense).script(&[1]).start();
    let mut cold = Settings::default();
    cold.temperature = -1.0;
    assert_eq!(rig.reply(Request::new(vec![])), Err(Error::EmptyPrompt));
    assert_eq!(rig.reply(Request::new(vec![24])), Err(Error::Token { token: 24, vocabulary: 24 }));
    assert_eq!(
        rig.reply(greedy(vec![1], 1).stop_tokens([30])),
        Err(Error::Token { token: 30, vocabulary: 24 })
    );
    assert_eq!(
        rig.reply(greedy(Prompt::new([1]).boundaries([2]), 1)),
        Err(Error::Position { position: 2, end: 2 })
    );
    assert!(matches!(rig.reply(Request::new(vec![1]).settings(cold)), Err(Error::Sampling(_))));
    let refusal = |request| rig.engine.readout(request).unwrap_err();
    assert_eq!(refusal(ReadoutRequest::new(vec![1, 2], [2])), Error::Position { position: 2, end: 2 });
    assert_eq!(refusal(ReadoutRequest::scores(vec![1, 2], [1])), Error::Position { position: 1, end: 1 });
    assert!(matches!(refusal(ReadoutRequest::new(vec![1, 2], [])), Error::Invalid(_)));
    assert!(rig.log().steps.is_empty());
}

#[test]
fn bad_options_are_refused() {
    let setup = Setup::new(Kind::Dense).script(&[1]);
    assert!(matches!(setup.start_with(|builder| builder.context(0)), Err(Error::Invalid(_))));
    assert!(matches!(setup.start_with(|builder| builder.parallel(0)), Err(Error::Invalid(_))));
}

#[test]
fn logits_that_are_not_finite_fail_one_request_and_never_become_a_token() {
    let mut rig = Setup::overlapping(Kind::Hybrid).script(&[&[1, 2, 3, NAN][..], &[4; 50]].concat()).start();
    let sound = rig.engine.generate(greedy(tokens(1, 10), 20)).unwrap();
    for request in
        [greedy(vec![0], 9), greedy(vec![0], 9).log_probs(0), greedy(vec![0], 9).logits_hook(|_, _| ())]
    {
        let events = rig.events(rig.engine.generate(request).unwrap());
        let ids = events
            .iter()
            .filter_map(|event| if let Ok(Event::Token(token)) = event { Some(token.id) } else { None });
        assert_eq!((ids.collect(), events.last()), (vec![1, 2, 3], Some(&Err(Error::NonFinite))));
    }
    let readout = rig.engine.readout(ReadoutRequest::scores(tokens(2, 9), [3])).unwrap();
    assert_eq!(rig.finish(readout), Err(Error::NonFinite));
    assert!(Error::NonFinite.to_string().contains("--cache-type f32"));
    assert_eq!(rig.finish(sound.reply()).unwrap().ids, [4; 20]);
    rig.assert_no_leak();
}

#[test]
fn a_lost_device_fails_every_pending_and_later_call() {
    let mut rig =
        Setup::overlapping(Kind::Dense).script(&[1]).start_with(|builder| builder.parallel(1)).unwrap();
    let pending = rig.engine.generate_all([greedy(vec![0], 99), greedy(vec![0], 99)]).unwrap();
    rig.ticks(3);
    rig.log().failure = Some(kernels::Error::DeviceLost("unplugged".into()));
    let lost = Error::DeviceLost("unplugged".into());
    for generation in pending {
        assert_eq!(rig.finish(generation.reply()), Err(lost.clone()));
    }
    assert!(rig.work.is_none(), "the loop still holds the runner");
    assert_eq!(rig.engine.health(), Err(lost.clone()));
    assert_eq!(rig.engine.snapshot(vec![1]).err(), Some(lost));
}

#[test]
fn after_another_failure_nothing_of_that_step_is_reused() {
    let mut rig = Setup::overlapping(Kind::Dense).start();
    let snapshot = rig.finish(rig.engine.snapshot(tokens(1, 50)).unwrap()).unwrap();
    let request = || greedy(snapshot.extend(&tokens(2, 40)), 9);
    let failure = kernels::Error::Device("busy".into());
    rig.log().failure = Some(failure.clone());
    assert_eq!(rig.reply(request()), Err(Error::Backend(failure)));
    rig.log().failure = None;
    let reply = rig.reply(request()).unwrap();
    assert_eq!((reply.usage.cached_tokens, reply.ids.len()), (0, 9));
}

#[test]
fn a_loop_that_is_dropped_fails_its_calls() {
    let mut rig = Setup::new(Kind::Dense).script(&[1]).start();
    let running = rig.engine.generate(greedy(vec![0], 99)).unwrap();
    rig.tick();
    let unseen = rig.engine.snapshot(vec![1]).unwrap();
    rig.work = None;
    assert_eq!(running.wait(), Err(Error::Stopped));
    assert_eq!(unseen.wait().err(), Some(Error::Stopped));
    assert_eq!(rig.engine.generate(greedy(vec![0], 1)).err(), Some(Error::Stopped));
}
