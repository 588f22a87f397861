//! No request makes another wait long, or fail.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use weftline_engine::{Constraint, Error, Event, Generation, Prompt, Request, ResumeHandle};

use super::programs::{KINDS, Kind, tokens};
use super::rig::{Rig, Setup, greedy, lively};
use super::sampling::Alternate;

fn both_devices(kind: Kind) -> [Setup; 2] {
    [Setup::new(kind), Setup::overlapping(kind)]
}

/// How many steps finish before `generation` has its first token, the step that samples it included.
fn steps_to_first_token(rig: &mut Rig, generation: &mut Generation) -> usize {
    let before = rig.log().awaited.len();
    while !matches!(rig.finish(generation.next_event()).unwrap().unwrap(), Event::Token(_)) {}
    rig.log().awaited.len() - before
}

#[test]
fn a_short_prompt_overtakes_long_ones() {
    for setup in KINDS.into_iter().flat_map(both_devices) {
        for long_prompts in [1, 3] {
            let mut rig = setup.clone().script(&[1]).start();
            let start = |seed| rig.engine.generate(greedy(tokens(seed, 4000), 1)).unwrap();
            let _long: Vec<_> = (0..long_prompts).map(start).collect();
            rig.ticks(5);
            // A chat's boundaries would each end a chunk of a model that needs checkpoints.
            let prompt = Prompt::new(tokens(9, 20)).boundaries([5, 10, 15]);
            let mut short = rig.engine.generate(greedy(prompt, 3)).unwrap();
            let steps = steps_to_first_token(&mut rig, &mut short);
            assert!(steps <= 3, "{steps} steps on {setup:?}");
        }
    }
}

#[test]
fn short_prompts_cannot_starve_a_long_one() {
    let mut rig = Setup::new(Kind::Dense).script(&[1]).start();
    let mut long = rig.engine.generate(greedy(tokens(0, 960), 1)).unwrap();
    let _short: Vec<_> =
        (1..200).map(|seed| rig.engine.generate(greedy(tokens(seed, 40), 1)).unwrap()).collect();
    // It keeps half of each chunk of 48 tokens, less the rows of single tokens.
    let steps = steps_to_first_token(&mut rig, &mut long);
    assert!((40..=42).contains(&steps), "{steps}");
}

#[test]
fn prompts_of_one_length_are_prefilled_in_order() {
    let mut rig = Setup::new(Kind::Dense).script(&[1]).start();
    let mut all = rig.engine.generate_all((0..4).map(|seed| greedy(tokens(seed, 480), 1))).unwrap();
    for generation in &mut all {
        assert_eq!(steps_to_first_token(&mut rig, generation), 10);
    }
}

#[test]
fn a_request_with_many_choices_gives_up_a_slot_and_loses_nothing() {
    for setup in KINDS.into_iter().flat_map(both_devices) {
        let choice = |seed| Request::new(tokens(1, 6)).settings(lively(seed)).max_tokens(60);
        let mut rig = setup.start_with(|builder| builder.parallel(4)).unwrap();
        let choices = rig.engine.generate_all((0..6).map(choice)).unwrap();
        rig.ticks(3);

        let mut newcomer = rig.engine.generate(greedy(tokens(2, 5), 3)).unwrap();
        let steps = steps_to_first_token(&mut rig, &mut newcomer);
        assert!(steps <= 3, "{steps} steps on {setup:?}");
        assert_eq!(rig.engine.stats().preemptions, 1);

        let mut alone = setup.start();
        for (seed, generation) in (0..).zip(choices) {
            assert_eq!(rig.finish(generation.reply()).unwrap().ids, alone.reply(choice(seed)).unwrap().ids);
        }
        rig.assert_no_leak();
    }
}

#[test]
fn requests_take_turns_at_a_single_slot() {
    let mut rig = Setup::new(Kind::Dense).script(&[1]).start_with(|builder| builder.parallel(1)).unwrap();
    let _choices = rig.engine.generate_all((0..40).map(|_| greedy(vec![0], 10))).unwrap();
    let mut newcomer = rig.engine.generate(greedy(vec![1], 1)).unwrap();
    rig.tick();
    // Its turn comes after the one choice that is running, at the latest.
    assert!(steps_to_first_token(&mut rig, &mut newcomer) <= 11);
}

#[test]
fn a_request_with_many_choices_gives_up_memory() {
    let setup = Setup { limits: (8, u32::MAX), context: 256, ..Setup::new(Kind::Dense).script(&[1]) };
    let mut rig = setup.start();
    let _choices = rig.engine.generate_all((0..12).map(|seed| greedy(tokens(seed, 5), 200))).unwrap();
    rig.ticks(10);
    assert!(rig.engine.stats().waiting > 0, "the memory should be full");
    let mut newcomer = rig.engine.generate(greedy(tokens(20, 5), 3)).unwrap();
    assert!(steps_to_first_token(&mut rig, &mut newcomer) <= 3);
}

/// Whether the next mask of a [`Gated`] constraint is ready, and who waits for it.
#[derive(Default)]
struct Gate {
    is_open: bool,
    resume: Option<ResumeHandle>,
}

/// [`Alternate`], whose masks from number `slow_from` on are each ready only once the test opens the gate.
struct Gated {
    inner: Alternate,
    masks: u32,
    slow_from: u32,
    gate: Arc<Mutex<Gate>>,
}

impl Constraint for Gated {
    fn wait_for_mask(&mut self, _: Duration, resume: &ResumeHandle) -> bool {
        let mut gate = self.gate.lock().unwrap();
        let is_ready = self.masks < self.slow_from || gate.is_open;
        gate.resume = (!is_ready).then(|| resume.clone());
        is_ready
    }

    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        let was_open = std::mem::take(&mut self.gate.lock().unwrap().is_open);
        assert!(was_open || self.masks < self.slow_from, "the engine would have blocked");
        self.masks += 1;
        self.inner.mask()
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.inner.accept(token)
    }
}

#[test]
fn a_slow_constraint_delays_only_its_own_request_and_changes_no_token() {
    for setup in KINDS.into_iter().flat_map(both_devices) {
        for (slow_from, on_host, slots) in [(0, false, 2), (50, false, 1), (0, true, 1), (50, true, 2)] {
            let request = || {
                let request = Request::new(tokens(1, 21)).settings(lively(5)).max_tokens(60);
                if on_host { request.log_probs(0) } else { request }
            };
            let expected = setup.start().reply(request().constraint(Alternate::default())).unwrap();

            let gate = Arc::<Mutex<Gate>>::default();
            let constraint = Gated { inner: Alternate::default(), masks: 0, slow_from, gate: gate.clone() };
            let mut rig = setup.start_with(|builder| builder.parallel(slots)).unwrap();
            let mut slow = Box::pin(rig.engine.generate(request().constraint(constraint)).unwrap().reply());
            assert_eq!(rig.reply(greedy(tokens(2, 5), 200)).unwrap().ids.len(), 200);
            assert_eq!(rig.engine.stats().generated_tokens, u64::from(200 + slow_from));

            for _ in slow_from..60 {
                assert!(block_on(poll_once(&mut slow)).is_none());
                let mut opened = gate.lock().unwrap();
                opened.is_open = true;
                opened.resume.take().expect("the engine waits for this mask").resume();
                drop(opened);
                rig.ticks(8);
            }
            assert_eq!(rig.finish(slow).unwrap().ids, expected.ids);
            rig.assert_no_leak();
        }
    }
}

/// A constraint whose mask is never ready. It waits for as long as it is allowed to, and adds that time up.
struct Stuck(Arc<Mutex<Duration>>);

impl Constraint for Stuck {
    fn wait_for_mask(&mut self, timeout: Duration, _: &ResumeHandle) -> bool {
        *self.0.lock().unwrap() += timeout;
        std::thread::sleep(timeout);
        false
    }

    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        unreachable!("no mask is ever ready")
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        unreachable!("no token is ever sampled")
    }
}

#[test]
fn many_slow_constraints_share_one_allowance_of_waiting() {
    for setup in both_devices(Kind::Dense) {
        let mut rig = setup.script(&[1]).start();
        let allowed = Arc::<Mutex<Duration>>::default();
        let stuck = (0..31).map(|_| greedy(vec![0], 5).constraint(Stuck(allowed.clone())));
        let _stuck = rig.engine.generate_all(stuck).unwrap();
        assert_eq!(rig.reply(greedy(vec![0], 20)).unwrap().ids, [1; 20]);
        assert_eq!(*allowed.lock().unwrap(), Duration::from_millis(100));
    }
}

/// Panics in the method with this name.
struct Panicking(&'static str);

impl Constraint for Panicking {
    fn wait_for_mask(&mut self, _: Duration, _: &ResumeHandle) -> bool {
        assert!(self.0 != "wait", "in wait");
        true
    }

    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        assert!(self.0 != "mask", "in mask");
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        panic!("in {}", self.0)
    }
}

#[test]
fn a_hook_or_constraint_that_panics_fails_only_its_request() {
    for setup in both_devices(Kind::Hybrid) {
        let mut rig = setup.script(&[1]).start();
        let bystander = rig.engine.generate(greedy(vec![0], 200)).unwrap();
        let hooked = rig.reply(greedy(vec![0], 5).logits_hook(|_, _| panic!("out of luck")));
        assert_eq!(hooked, Err(Error::Panicked { culprit: "logits hook", message: "out of luck".into() }));
        for method in ["wait", "mask", "accept"] {
            let reply = rig.reply(greedy(vec![0], 5).constraint(Panicking(method)));
            assert_eq!(
                reply,
                Err(Error::Panicked { culprit: "constraint", message: format!("in {method}") })
            );
        }
        assert_eq!(rig.finish(bystander.reply()).unwrap().ids, [1; 200]);
        assert_eq!(rig.engine.health(), Ok(()));
        rig.assert_no_leak();
    }
}
