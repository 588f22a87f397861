//! Chooses how many tokens to draft, from measured times and acceptance. It reads no clock.

use std::collections::VecDeque;

/// The lengths of draft that are tried. With the anchor they are powers of two, which devices round up to.
const LENGTHS: [u32; 4] = [1, 3, 7, 15];
/// How much faster than plain decoding a length must promise to be.
const LEAST_GAIN: f64 = 1.03;
/// The share of plain decoding's time that may go on finding out whether drafts have become useful.
const PROBE_SHARE: f64 = 0.015;
/// What each round leaves of the weight of those before it.
const MEMORY: f64 = 0.8;
/// The tokens that a reply is expected to have left, unless its limit is nearer.
const HORIZON: u32 = 512;
/// After this many rounds in a row, plain steps are timed again.
const STALE_ROUNDS: u32 = 128;

/// The latest times of one kind of step.
#[derive(Clone, Debug)]
struct Times {
    latest: VecDeque<f64>,
    /// Whether to ignore the next, which includes compiling its kernels.
    is_cold: bool,
}

impl Times {
    fn add(&mut self, time: f64) {
        if !std::mem::take(&mut self.is_cold) {
            self.latest.push_front(time);
            self.latest.truncate(5);
        }
    }

    fn median(&self) -> Option<f64> {
        let mut sorted = Vec::from(self.latest.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().checked_sub(1)? / 2).copied()
    }
}

#[derive(Debug)]
pub struct Tuner {
    longest: u32,
    /// In seconds.
    step: Times,
    /// The rounds since it was last timed.
    step_age: u32,
    /// For each of [`LENGTHS`], in plain steps.
    rounds: [Times; 4],
    /// The seconds that a draft model takes for each token that it has missed.
    catch_up: Times,
    /// Recent drafts that were accepted, and recent rounds that ended in a rejection.
    accepted: f64,
    rejected: f64,
    /// The seconds that probes may still lose.
    credit: f64,
}

impl Tuner {
    /// For drafts of at most `longest`, on a device that `compiles` kernels as it first needs them.
    pub fn new(longest: u32, compiles: bool) -> Self {
        let step = Times { latest: VecDeque::new(), is_cold: compiles };
        let rounds = [(); 4].map(|()| step.clone());
        let catch_up = step.clone();
        Self { longest, step, step_age: 0, rounds, catch_up, accepted: 2.0, rejected: 1.0, credit: 0.0 }
    }

    /// Forgets the time of a plain step, which depends on the reply's length and on the machine's load.
    pub fn restart(&mut self) {
        self.step.latest.clear();
    }

    /// How many tokens to draft now for a reply with `room` for more, if the drafter must first evaluate `lag`.
    /// It is 0 if drafting would lose time, and `None` until plain steps have been timed.
    pub fn length(&self, lag: u32, room: u32) -> Option<u32> {
        let (step, entry) = (self.step()?, f64::from(lag) * self.catch_up.median().unwrap_or(0.0));
        let pays = |gain: f64| f64::from(room.min(HORIZON)) * step * (1.0 - 1.0 / gain) > entry;
        Some(match self.best() {
            Some((length, gain)) => u32::from(pays(gain)) * length,
            None => u32::from(self.credit >= (self.cost(0) - 1.0) * step + entry),
        })
    }

    pub fn stepped(&mut self, tokens: u32, time: f64) {
        self.step.add(time / f64::from(tokens));
        (self.step_age, self.credit) = (0, self.credit + PROBE_SHARE * time);
    }

    pub fn caught_up(&mut self, tokens: u32, time: f64) {
        self.catch_up.add(time / f64::from(tokens.max(1)));
        self.credit -= if self.best().is_none() { time } else { 0.0 };
    }

    /// Takes a round in which `drafted` drafts gave `gained` tokens.
    pub fn verified(&mut self, drafted: u32, gained: u32, time: f64) {
        let Some(step) = self.step() else { return };
        if self.best().is_none() {
            self.credit += f64::from(gained) * step - time;
        }
        self.rounds[LENGTHS.partition_point(|&length| length < drafted)].add(time / step);
        self.accepted = MEMORY * self.accepted + f64::from(gained.saturating_sub(1));
        self.rejected = MEMORY * self.rejected + f64::from(gained <= drafted);

        self.step_age += 1;
        if self.step_age == STALE_ROUNDS {
            self.restart();
            // So that a length which was slow once is tried again in the end.
            self.rounds.iter_mut().for_each(|times| _ = times.latest.pop_back());
        }
    }

    /// The time of a plain step, once that is known well enough. A clock can be too coarse to tell.
    fn step(&self) -> Option<f64> {
        self.step.median().filter(|&time| time > 0.0 && self.step.latest.len() >= 2)
    }

    /// The length that promises the most tokens a second and its gain, if that beats plain decoding.
    fn best(&self) -> Option<(u32, f64)> {
        let chance = self.accepted / (self.accepted + self.rejected);
        let classes = 0..=LENGTHS.partition_point(|&length| length < self.longest);
        let gains = classes.map(|class| {
            let length = LENGTHS[class].min(self.longest);
            let tokens: f64 = (0..=length as i32).map(|drafts| chance.powi(drafts)).sum();
            (length, tokens / self.cost(class))
        });
        gains.filter(|&(_, gain)| gain > LEAST_GAIN).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// A round's time in plain steps. For a length that has not been tried, it is a hopeful guess from the nearest.
    fn cost(&self, class: usize) -> f64 {
        let measured =
            self.rounds.iter().enumerate().filter_map(|(other, times)| Some((other, times.median()?)));
        let (other, cost) = measured.min_by_key(|(other, _)| other.abs_diff(class)).unwrap_or((0, 1.2));
        let ratio = f64::from(LENGTHS[class]) / f64::from(LENGTHS[other]);
        1.0 + (cost - 1.0).max(0.0) * ratio.min(ratio.sqrt())
    }
}

#[cfg(test)]
mod tests {
    use super::Tuner;

    /// Decodes `tokens` at one second a plain step, with drafts that are right up to `right` in a row. Gives
    /// the time for each token, and the length of the last round.
    fn decode(tuner: &mut Tuner, tokens: u32, right: u32, round: impl Fn(f64) -> f64) -> (f64, u32) {
        let (mut done, mut time, mut last) = (0, 0.0, 0);
        while done < tokens {
            let length = tuner.length(0, 1000).unwrap_or(0);
            let (gained, cost) =
                if length == 0 { (1, 1.0) } else { (length.min(right) + 1, round(length.into())) };
            if length == 0 {
                tuner.stepped(1, cost);
            } else {
                tuner.verified(length, gained, cost);
                last = length;
            }
            (done, time) = (done + gained, time + cost);
        }
        (time / f64::from(done), last)
    }

    #[test]
    fn a_useless_draft_costs_little_whatever_its_price() {
        for (fixed, each) in [(0.0, 0.1), (1.0, 0.05), (0.0, 0.5), (0.0, 1.2)] {
            for compiles in [false, true] {
                let (time, _) = decode(&mut Tuner::new(15, compiles), 500, 0, |n| 1.0 + fixed + each * n);
                assert!(time < 1.05, "{time} at {fixed} + {each} a draft");
            }
        }
    }

    #[test]
    fn a_right_draft_that_is_too_slow_is_dropped() {
        let (time, _) = decode(&mut Tuner::new(15, false), 500, 15, |n| 1.0 + 1.3 * n);
        assert!(time < 1.05, "{time}");
    }

    #[test]
    fn the_length_follows_the_acceptance_and_the_cost() {
        assert_eq!(decode(&mut Tuner::new(15, false), 300, 15, |n| 1.0 + 0.1 * n).1, 15);
        assert_eq!(decode(&mut Tuner::new(5, true), 300, 15, |n| 2.0 + 0.05 * n).1, 5);
        let (time, length) = decode(&mut Tuner::new(15, false), 300, 1, |n| 1.0 + 0.3 * n);
        assert!(time < 0.9 && length <= 3, "{time}, {length}");
    }

    #[test]
    fn drafting_resumes_when_drafts_become_right() {
        let (mut tuner, round) = (Tuner::new(15, false), |n| 1.0 + 0.3 * n);
        decode(&mut tuner, 500, 0, round);
        assert!(tuner.best().is_none());
        let (time, length) = decode(&mut tuner, 300, 15, round);
        assert!(time < 0.5 && length == 15, "{time}, {length}");
    }

    #[test]
    fn steps_that_were_slow_once_do_not_keep_a_losing_draft_going() {
        let (mut tuner, round) = (Tuner::new(15, false), |n| 1.0 + 1.3 * n);
        (0..5).for_each(|_| tuner.stepped(1, 30.0));
        decode(&mut tuner, 400, 1, round);
        let (time, _) = decode(&mut tuner, 500, 1, round);
        assert!(time < 1.05, "{time}");
    }

    #[test]
    fn a_draft_model_catches_up_only_if_that_can_pay() {
        let (mut winning, mut losing) = (Tuner::new(7, false), Tuner::new(7, false));
        decode(&mut winning, 100, 7, |n| 1.0 + 0.3 * n);
        decode(&mut losing, 100, 0, |n| 1.0 + 0.3 * n);
        winning.caught_up(10, 1.0);
        losing.caught_up(10, 1.0);
        (0..200).for_each(|_| losing.stepped(1, 1.0));
        assert_eq!((winning.length(1000, 12), winning.length(1000, 400)), (Some(0), Some(7)));
        assert_eq!((losing.length(200, 400), losing.length(5, 400)), (Some(0), Some(1)));
    }
}
