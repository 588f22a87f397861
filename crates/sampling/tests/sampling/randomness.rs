//! Chi-square tests. The seeds are fixed, so none is flaky.

use weftline_sampling::{Stream, uniform};

use crate::sampler;

const DRAWS: u32 = 100_000;
const STREAMS: [Stream; 4] = [Stream::Sample, Stream::Draft, Stream::Accept, Stream::Residual];

/// How many deviations the chi-square of `draw` is from its mean, by the Wilson-Hilferty approximation.
fn deviations(shares: &[f64], mut draw: impl FnMut(u32) -> usize) -> f64 {
    let mut counts = vec![0.0; shares.len()];
    (0..DRAWS).for_each(|index| counts[draw(index)] += 1.0);
    let expected = shares.iter().map(|share| share * f64::from(DRAWS));
    let chi: f64 = expected.zip(counts).map(|(expected, count)| (count - expected).powi(2) / expected).sum();
    let freedom = (shares.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    ((chi / freedom).cbrt() - (1.0 - variance)).abs() / variance.sqrt()
}

/// Whether the pairs fill a 16 by 16 grid evenly, as independent uniform numbers do.
fn independent(pair: impl Fn(u32) -> (f32, f32)) -> bool {
    let cell = |(a, b): (f32, f32)| 16 * (16.0 * a) as usize + (16.0 * b) as usize;
    deviations(&[1.0 / 256.0; 256], |index| cell(pair(index))) < 4.0
}

#[test]
fn draws_follow_the_distribution_over_positions_and_over_seeds() {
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
    // The test can tell one percent.
    assert!(deviations(&[0.05, 0.39, 0.001, 0.26, 0.199, 0.1], first) > 4.0);
}

#[test]
fn neighbouring_positions_seeds_and_streams_are_independent() {
    let sample = |seed: u64, position| uniform(seed, position, Stream::Sample);
    for seed in [0, 1, u64::MAX] {
        assert!(independent(|at| (sample(seed, 2 * at), sample(seed, 2 * at + 1))));
        assert!(independent(|at| (sample(seed, at), sample(seed ^ 1, at))));
        assert!(independent(|at| (sample(seed, at), sample(seed ^ 1 << 32, at))));
    }
    assert!(independent(|at| (sample(at.into(), 1), sample(u64::from(at) + 1, 0))));
    for (index, &a) in STREAMS.iter().enumerate() {
        for &b in &STREAMS[..index] {
            assert!(independent(|at| (uniform(3, at, a), uniform(3, at, b))), "{a:?} and {b:?}");
        }
    }
    assert!(!independent(|at| (sample(0, at), sample(0, at))));
}

#[test]
fn a_draw_depends_on_its_position_and_not_on_how_it_was_reached() {
    let (logits, mut stepped) = ([0.0; 1000], sampler(1000, &[1], |s| s.seed = 9));
    let before = stepped.draw(&logits, None);
    [2, 3].into_iter().for_each(|token| stepped.observe(token));
    let prompted = sampler(1000, &[1, 2, 3], |s| s.seed = 9);
    assert_eq!(stepped.draw(&logits, None), prompted.draw(&logits, None));
    assert_ne!(stepped.draw(&logits, None), before);
}
