//! Chi-square tests. The seeds are fixed, so none is flaky.

use weftline_sampling::{MAX_TOP_K, gumbel, uniform};

use crate::sampler;

const DRAWS: u32 = 100_000;

/// How many deviations the chi-square of `draw` is from its mean, by the Wilson-Hilferty approximation.
fn deviations(shares: &[f64], mut draw: impl FnMut(u32) -> usize) -> f64 {
    let mut counts = vec![0.0; shares.len()];
    for index in 0..DRAWS {
        counts[draw(index)] += 1.0;
    }
    let expected = shares.iter().map(|share| share * f64::from(DRAWS));
    let chi: f64 = expected.zip(counts).map(|(expected, count)| (count - expected).powi(2) / expected).sum();
    let freedom = (shares.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    ((chi / freedom).cbrt() - (1.0 - variance)).abs() / variance.sqrt()
}

/// Whether the pairs fill a 16 by 16 grid evenly, as independent uniform numbers do.
fn independent(pair: impl Fn(u32) -> (f64, f64)) -> bool {
    let cell = |(a, b): (f64, f64)| 16 * (16.0 * a) as usize + (16.0 * b) as usize;
    deviations(&[1.0 / 256.0; 256], |index| cell(pair(index))) < 4.0
}

#[test]
fn samples_follow_the_distribution_over_positions_and_over_seeds() {
    let shares = [0.05, 0.4, 0.001, 0.25, 0.199, 0.1];
    let logits = shares.map(|share: f64| share.ln() as f32);
    let mut reply = sampler(6, &[], |s| s.seed = 7);
    let next = |_| {
        let token = reply.draw(&logits, None).unwrap();
        reply.observe(token);
        token as usize
    };
    assert!(deviations(&shares, next) < 4.0);
    let first = |seed: u32| sampler(6, &[], |s| s.seed = seed.into()).draw(&logits, None).unwrap() as usize;
    assert!(deviations(&shares, first) < 4.0);
    // The test detects an error of one percent.
    assert!(deviations(&[0.05, 0.39, 0.001, 0.26, 0.199, 0.1], first) > 4.0);
}

#[test]
fn neighbouring_positions_seeds_and_tokens_are_independent() {
    let sample = |seed: u64, position| uniform(seed, position, 5);
    for seed in [0, 1, u64::MAX] {
        assert!(independent(|at| (sample(seed, 2 * at), sample(seed, 2 * at + 1))));
        assert!(independent(|at| (sample(seed, at), sample(seed ^ 1, at))));
        assert!(independent(|at| (sample(seed, at), sample(seed ^ 1 << 32, at))));
    }
    assert!(independent(|at| (sample(at.into(), 1), sample(u64::from(at) + 1, 0))));
    for other in [1, 2, 1 << 17] {
        assert!(independent(|at| (uniform(3, at, 0), uniform(3, at, other))), "token {other}");
    }
    assert!(independent(|at| (uniform(3, 9, 2 * at), uniform(3, 9, 2 * at + 1))));
    assert!(independent(|at| (uniform(3, at, 1), uniform(3, at + 1, 0))));
    assert!(!independent(|at| (sample(0, at), sample(0, at))));
}

#[test]
fn a_sampled_token_depends_on_its_position_and_not_on_how_it_was_reached() {
    let logits = [0.0; 1000];
    let mut stepped = sampler(1000, &[1], |s| s.seed = 9);
    let before = stepped.draw(&logits, None);
    for token in [2, 3] {
        stepped.observe(token);
    }
    let prompted = sampler(1000, &[1, 2, 3], |s| s.seed = 9);
    assert_eq!(stepped.draw(&logits, None), prompted.draw(&logits, None));
    assert_ne!(stepped.draw(&logits, None), before);
}

#[test]
fn a_sampled_token_is_the_highest_noisy_logit_that_survives() {
    let logits = [1.0, 3.0, -2.0, 2.5, 2.0];
    for seed in 0..500 {
        let score = |token: u32| f64::from(logits[token as usize]) / 2.0 + gumbel(seed, 2, token);
        let best = [1, 3, 4].into_iter().max_by(|&a, &b| score(a).total_cmp(&score(b)));
        let sampler = sampler(5, &[0, 0], |s| (s.seed, s.temperature, s.top_k) = (seed, 2.0, 3));
        assert_eq!(sampler.draw(&logits, None).ok(), best);
    }
}

#[test]
fn a_long_tail_keeps_its_mass() {
    // One token against 250,000 that together are as likely. Each of them needs noise of about 12 to win.
    const TAIL: u32 = 250_000;
    let tail_wins = |position: &u32| {
        let luckiest = (1..=TAIL).map(|token| uniform(1, *position, token)).fold(0.0, f64::max);
        -(-luckiest.ln()).ln() - f64::from(TAIL).ln() > gumbel(1, *position, 0)
    };
    // The bounds are four standard deviations from the mean.
    assert!((160..=240).contains(&(0..400).filter(tail_wins).count()));
}

#[test]
fn a_draft_shares_the_noise_of_its_target() {
    let logits = |shares: [f32; 4]| shares.map(f32::ln);
    let target = logits([0.4, 0.3, 0.2, 0.1]);
    let draft = logits([0.35, 0.35, 0.2, 0.1]);
    let agreement = |seeds_apart: u64| {
        let draws = |seed: &u64| {
            let real = sampler(4, &[1], |s| s.seed = *seed);
            let guess = sampler(4, &[1], |s| s.seed = seed + seeds_apart);
            real.draw(&target, None) == guess.for_drafts().draw(&draft, None)
        };
        (0..20_000).filter(draws).count() as f64 / 20_000.0
    };
    // The distributions are d = 0.05 apart. Shared noise gives at least (1 - d) / (1 + d), and nothing beats 1 - d.
    assert!((0.95 / 1.05..0.95).contains(&agreement(0)));
    assert!((agreement(1) - 0.295).abs() < 0.015);
}

#[test]
fn a_sampler_for_drafts_keeps_only_the_filters_and_the_seed() {
    let shape =
        |s: &mut weftline_sampling::Settings| (s.seed, s.temperature, s.top_p, s.min_p) = (4, 0.5, 0.8, 0.1);
    let mut target = sampler(1000, &[1], |s| {
        shape(s);
        s.banned = vec![3];
        s.bias = vec![(4, 1.0)];
        s.repeat_penalty = 1.5;
        s.presence_penalty = 1.0;
    });
    target.observe(2);
    let plain = sampler(1000, &[1, 2], |s| {
        shape(s);
        s.top_k = MAX_TOP_K;
    });
    assert_eq!(target.for_drafts(), plain);
}
