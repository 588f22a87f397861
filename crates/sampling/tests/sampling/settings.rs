//! Each setting, and their order, by values worked out from the definitions.

use weftline_sampling::{Error, Sampler, Settings};

use crate::sampler;

/// The logits of the probabilities 0.1, 0.4, 0.2 and 0.3.
fn tenths() -> [f32; 4] {
    [1.0_f32, 4.0, 2.0, 3.0].map(f32::ln)
}

/// Asserts that the distribution holds just these tokens, in this order, in proportion to these weights.
#[track_caller]
fn assert_odds(sampler: &Sampler, logits: &[f32], mask: Option<&[u32]>, expected: &[(u32, f64)]) {
    let found = sampler.distribution(logits, mask).unwrap();
    let total: f64 = expected.iter().map(|(_, weight)| weight).sum();
    let near = |(a, b): (&(u32, f64), &(u32, f64))| a.0 == b.0 && (a.1 - b.1 / total).abs() < 1e-6;
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(near), "{found:?}");
}

#[track_caller]
fn assert_tenths(change: impl FnOnce(&mut Settings), expected: &[(u32, f64)]) {
    assert_odds(&sampler(4, &[], change), &tenths(), None, expected);
}

/// Asserts that `logits` give the distribution that a sampler without adjustments gives for `adjusted`.
#[track_caller]
fn assert_adjusted(sampler: &Sampler, logits: &[f32], adjusted: &[f64]) {
    let mut expected: Vec<_> = (0..).zip(adjusted.iter().map(|logit| logit.exp())).collect();
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    assert_odds(sampler, logits, None, &expected);
}

#[test]
fn temperature_raises_odds_to_a_power() {
    assert_tenths(|_| {}, &[(1, 4.0), (3, 3.0), (2, 2.0), (0, 1.0)]);
    assert_tenths(|s| s.temperature = 0.5, &[(1, 16.0), (3, 9.0), (2, 4.0), (0, 1.0)]);
    assert_tenths(|s| s.temperature = 0.0, &[(1, 1.0)]);
    assert_tenths(|s| s.temperature = 1e-40, &[(1, 1.0)]);
}

#[test]
fn ties_go_to_the_lowest_id() {
    assert_eq!(sampler(4, &[], |s| s.temperature = 0.0).draw(&[-1.0, -0.0, 0.0, 0.0], None), Ok(1));
    assert_odds(&sampler(999, &[], |s| s.top_k = 3), &[2.0; 999], None, &[(0, 1.0), (1, 1.0), (2, 1.0)]);
}

#[test]
fn top_k_equals_a_full_sort() {
    let logits: Vec<_> = (0..5000_u32).map(|token| (token * 7919 % 613) as f32 / 100.0).collect();
    let mut order: Vec<_> = (0..).zip(logits.iter().map(|&logit| f64::from(logit).exp())).collect();
    order.sort_by(|a, b| b.1.total_cmp(&a.1));
    for top_k in [1, 2, 40, 256, 2500, 5000, 9000] {
        let expected = &order[..top_k.min(5000) as usize];
        assert_odds(&sampler(5000, &[], |s| s.top_k = top_k), &logits, None, expected);
    }
}

#[test]
fn top_p_keeps_the_shortest_prefix_that_reaches_it() {
    assert_tenths(|s| s.top_p = 0.0, &[(1, 1.0)]);
    assert_tenths(|s| s.top_p = 0.69, &[(1, 4.0), (3, 3.0)]);
    assert_tenths(|s| s.top_p = 0.71, &[(1, 4.0), (3, 3.0), (2, 2.0)]);
    assert_odds(&sampler(4, &[], |s| s.top_p = 0.5), &[0.0; 4], None, &[(0, 1.0), (1, 1.0)]);
}

#[test]
fn min_p_is_relative_to_the_likeliest() {
    assert_tenths(|s| s.min_p = 0.49, &[(1, 4.0), (3, 3.0), (2, 2.0)]);
    assert_tenths(|s| s.min_p = 0.51, &[(1, 4.0), (3, 3.0)]);
    assert_odds(&sampler(3, &[], |s| s.min_p = 1.0), &[1.0, 0.0, 1.0], None, &[(0, 1.0), (2, 1.0)]);
}

#[test]
fn filters_apply_in_order_after_the_temperature() {
    // 16/30 reaches a half, where 4/10 would not; and 9/16 is under 0.6, where 3/4 is not.
    assert_tenths(|s| (s.temperature, s.top_p) = (0.5, 0.5), &[(1, 1.0)]);
    assert_tenths(|s| (s.temperature, s.min_p) = (0.5, 0.6), &[(1, 1.0)]);
    // Top-p sees 4/7 after top-k, but still 4/10 before min-p.
    assert_tenths(|s| (s.top_k, s.top_p) = (2, 0.5), &[(1, 1.0)]);
    assert_tenths(|s| (s.min_p, s.top_p) = (0.6, 0.5), &[(1, 4.0), (3, 3.0)]);
}

#[test]
fn bans_biases_and_masks_come_before_top_k() {
    assert_tenths(|s| (s.banned, s.top_k) = (vec![1], 2), &[(3, 3.0), (2, 2.0)]);
    assert_tenths(|s| (s.bias, s.top_k) = (vec![(0, 2_f32.ln()), (0, 3_f32.ln())], 2), &[(0, 6.0), (1, 4.0)]);
    assert_tenths(
        |s| (s.bias, s.banned) = (vec![(1, f32::NEG_INFINITY), (3, 1e9)], vec![3]),
        &[(2, 2.0), (0, 1.0)],
    );
    assert_odds(&sampler(4, &[], |s| s.top_k = 2), &tenths(), Some(&[0b0101]), &[(2, 2.0), (0, 1.0)]);
    // Tokens beyond a short mask are excluded.
    assert_odds(&sampler(70, &[], |_| {}), &[0.0; 70], Some(&[1 << 31, 2]), &[(31, 1.0), (33, 1.0)]);
}

#[test]
fn the_repeat_penalty_applies_once_within_its_window() {
    let mut sampler = sampler(4, &[3, 0, 1, 1], |s| (s.repeat_penalty, s.repeat_last_n) = (2.0, 3));
    let logits = [2.0, -1.0, 3.0, 4.0];
    assert_adjusted(&sampler, &logits, &[1.0, -2.0, 3.0, 4.0]);
    sampler.observe(2);
    assert_adjusted(&sampler, &logits, &[2.0, -2.0, 1.5, 4.0]);
    assert_eq!(sampler.position(), 5);
}

#[test]
fn presence_and_frequency_count_only_the_reply() {
    let mut sampler =
        sampler(4, &[3, 3], |s| (s.presence_penalty, s.frequency_penalty, s.repeat_last_n) = (0.5, 0.25, 1));
    for token in [0, 0, 0, 1] {
        sampler.observe(token);
    }
    assert_adjusted(&sampler, &[0.0; 4], &[-1.25, -0.75, 0.0, 0.0]);
}

#[test]
fn the_cap_comes_first_then_bias_then_penalties_then_temperature() {
    let mut sampler = sampler(2, &[], |s| {
        s.soft_cap = Some(2.0);
        s.bias = vec![(0, 4.0)];
        s.repeat_penalty = 3.0;
        s.presence_penalty = 0.5;
        s.temperature = 2.0;
    });
    sampler.observe(0);
    // (2 + 4) / 3 - 0.5, and 2 tanh(1/2); both halved.
    assert_adjusted(&sampler, &[1000.0, 1.0], &[0.75, 0.5_f64.tanh()]);
}

#[test]
fn bad_logits_are_errors_and_never_tokens() {
    let banning = sampler(2, &[], |s| (s.banned, s.soft_cap) = (vec![1], Some(30.0)));
    for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!(banning.draw(&[0.0, odd], None), Err(Error::NonFinite));
    }
    assert_eq!(banning.draw(&[0.0; 3], None), Err(Error::Length { found: 3, vocabulary: 2 }));
    assert_eq!(banning.draw(&[0.0; 2], Some(&[0b10])), Err(Error::NoCandidate));
    assert_eq!(sampler(2, &[], |_| {}).draw(&[f32::MIN, f32::MAX], None), Ok(1));
}

#[test]
fn bad_settings_are_refused_by_name() {
    let refused = |name: &str, change: fn(&mut Settings)| {
        let mut settings = Settings::default();
        change(&mut settings);
        let message = Sampler::new(settings, 10, &[]).unwrap_err().to_string();
        assert!(message.contains(name), "{message}");
    };
    refused("temperature", |s| s.temperature = -0.1);
    refused("temperature", |s| s.temperature = f32::NAN);
    refused("top-p", |s| s.top_p = 1.1);
    refused("min-p", |s| s.min_p = -0.1);
    refused("soft cap", |s| s.soft_cap = Some(0.0));
    refused("repeat penalty", |s| s.repeat_penalty = 0.0);
    refused("presence penalty", |s| s.presence_penalty = f32::INFINITY);
    refused("frequency penalty", |s| s.frequency_penalty = f32::NAN);
    refused("bias", |s| s.bias = vec![(0, f32::INFINITY)]);
    refused("token 10", |s| s.bias = vec![(10, 1.0)]);
    refused("token 11", |s| s.banned = vec![11]);
    assert_eq!(Sampler::new(Settings::default(), 10, &[12]), Err(Error::Token { token: 12, vocabulary: 10 }));
}
