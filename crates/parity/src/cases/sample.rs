//! The device's sampler against the host's, on logits that the test chooses.

use std::sync::Arc;

use weftline_kernels::{MAX_TOP_K, Op, Precision, SampledTokens, Sampling, Sequence, Step, StepInput};
use weftline_sampling::{Error, Sampler, Settings, gumbel};

use crate::pair::Pair;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial, require};

/// A device scores candidates in f32, so of two that are this near either may win.
const EDGE: f64 = 2e-5;

/// Checks that the host could have drawn `token`, and adds it to the host's history.
fn follow(host: &mut Sampler, logits: &[f32], mask: Option<&[u32]>, token: u32) -> Outcome {
    let score =
        |&(token, share): &(u32, f64)| share.ln() + gumbel(host.settings().seed, host.position(), token);
    let candidates = host.distribution(logits, mask)?;
    let best = candidates.iter().map(score).fold(f64::NEG_INFINITY, f64::max);
    let fits = candidates.iter().any(|candidate| candidate.0 == token && score(candidate) > best - EDGE);
    require!(
        fits,
        "it drew {token} at position {}, not {}, with {:?} and {} mask",
        host.position(),
        host.draw(logits, mask)?,
        host.settings(),
        if mask.is_some() { "a" } else { "no" }
    );
    host.observe(token);
    Ok(())
}

/// The logits are the row of `rows` that the token names.
pub fn start(t: &mut Trial, rows: &[Vec<f32>]) -> Outcome<Pair> {
    let mut model = t.model();
    model.limit_rows(16);
    let table = model.floats(rows[0].len() as u32, &rows.concat())?;
    let x = model.push(Op::Embed { table })?;
    let logits = model.push(Op::Select { x })?;
    model.sample(logits)?;
    t.start(&model, Precision::Exact, Tolerance::EXACT)
}

/// Selects every row of `ids`, and draws from the last.
pub fn drawing(slot: u32, ids: Vec<u32>, host: &Sampler) -> Sequence {
    let mut sequence = Sequence::new(slot, StepInput::Tokens { position: 0, ids }, Vec::new());
    sequence.select = (0..sequence.input.tokens()).collect();
    sequence.sampling = Some(Sampling::Start { sampler: Arc::new(host.clone()), stop: Vec::new() });
    sequence
}

/// Multiples of 1/64, so that two logits are equal or clearly apart.
fn coarse(t: &mut Trial, vocabulary: u32, size: f32) -> Vec<f32> {
    (0..vocabulary).map(|_| (64.0 * size * t.noise.normal()).round() / 64.0).collect()
}

/// Any settings, aimed at `favourites` so that they matter. The odd numbers cannot make accidental ties.
pub fn any_sampler(t: &mut Trial, vocabulary: u32, favourites: &[u32], penalised: bool) -> Outcome<Sampler> {
    let mut settings = Settings::default();
    settings.seed = t.any(proptest::num::u64::ANY);
    settings.temperature = t.one_of(&[0.0, 0.05, 0.7, 1.0, 1.0, 5.0]);
    let all = if vocabulary <= MAX_TOP_K { 0 } else { MAX_TOP_K };
    settings.top_k = t.one_of(&[1, 2, 7, 40, 64, 65, 255, MAX_TOP_K, all]);
    settings.top_p = t.one_of(&[1.0, 1.0, 0.9137, 0.4713, 0.0]);
    settings.min_p = t.one_of(&[0.0, 0.0, 0.0517, 0.613, 1.0]);
    settings.soft_cap = t.one_of(&[None, None, Some(30.0)]);
    settings.banned = (0..t.within(0..3)).map(|_| t.one_of(favourites)).collect();
    settings.bias = (0..t.within(0..3)).map(|_| (t.within(0..vocabulary), t.any(-3.0_f32..9.0))).collect();
    if penalised {
        settings.repeat_penalty = t.one_of(&[1.0, 1.3173, 0.7919]);
        settings.repeat_last_n = t.one_of(&[0, 1, 3, 64]);
        settings.presence_penalty = t.one_of(&[0.0, 0.8317, -0.4129]);
        settings.frequency_penalty = t.one_of(&[0.0, 0.3571]);
    }
    let prompt: Vec<_> = (0..t.within(0..8)).map(|_| t.one_of(favourites)).collect();
    Ok(Sampler::new(settings, vocabulary, &prompt)?)
}

pub fn settings(t: &mut Trial, vocabulary: u32) -> Outcome {
    let ramp =
        |slope: f32| (0..vocabulary).map(|token| (slope * token as f32 / 16.0).round() / 512.0).collect();
    let mut rows = vec![
        coarse(t, vocabulary, 2.0),
        coarse(t, vocabulary, 0.02),
        coarse(t, vocabulary, 1.0).iter().map(|logit| logit - 20.0).collect(),
        vec![1.5; vocabulary as usize],
        (0..vocabulary).map(|token| if token % 2 == 0 { -0.0 } else { 0.0 }).collect(),
        // Neighbours share the lead, and then tokens a fixed stride apart: either can swamp one thread.
        ramp(1.0),
        (0..vocabulary)
            .map(|token| if token % 256 == 3 { 4.0 } else { 0.0 } + (token % 5) as f32 / 8.0)
            .collect(),
    ];
    rows[0][vocabulary as usize - 1] = 6.0;
    let mut pair = start(t, &rows)?;
    let every = Sampler::new(Settings::default(), vocabulary, &[])?;
    for row in (0..rows.len()).cycle().take(t.by_effort(1, 3) * rows.len()) {
        let logits = &rows[row];
        let favourites: Vec<_> =
            every.distribution(logits, None)?.iter().take(6).map(|&(token, _)| token).collect();
        let mut hosts = Vec::new();
        let mut sequences = Vec::new();
        for slot in (0..t.one_of(&[1, 5])).rev() {
            let penalised = t.flip();
            hosts.push(any_sampler(t, vocabulary, &favourites, penalised)?);
            let ids = if slot == 2 { vec![0, row as u32] } else { vec![row as u32] };
            let mut sequence = drawing(slot, ids, &hosts[hosts.len() - 1]);
            // A mask may be short, which excludes the rest. Three tokens stay, as two may be banned.
            let words = t.one_of(&[1, vocabulary.div_ceil(32), vocabulary.div_ceil(32)]);
            let word = |at| t.noise.bits() as u32 & t.noise.bits() as u32 | if at == 0 { 0x1110 } else { 0 };
            sequence.mask = Some((0..words).map(word).collect()).filter(|_| t.within(0..3) == 0);
            sequences.push(sequence);
        }
        let step = Step::new(pair.plan, sequences);
        let output = pair.run(std::slice::from_ref(&step))?.remove(0);
        for ((host, sequence), sampled) in hosts.iter_mut().zip(&step.sequences).zip(output.sampled) {
            require!(sampled.tokens.len() == 1 && sampled.fault.is_none(), "one draw gave {sampled:?}");
            follow(host, logits, sequence.mask.as_deref(), sampled.tokens[0])
                .map_err(|problem| format!("from logits {row}, {problem}"))?;
        }
    }
    Ok(())
}

/// Penalties follow the reply through repeats and steps, and a new sampler forgets the old one's.
pub fn history(t: &mut Trial) -> Outcome {
    let vocabulary = 19;
    let rows: Vec<_> = (0..vocabulary).map(|_| coarse(t, vocabulary, 1.0)).collect();
    let mut pair = start(t, &rows)?;
    let tokens: Vec<_> = (0..vocabulary).collect();
    for _ in 0..3 {
        let hosts = (0..4).map(|_| any_sampler(t, vocabulary, &tokens, true)).collect::<Outcome<Vec<_>>>()?;
        let first = Step::new(
            pair.plan,
            (0..).zip(&hosts).map(|(slot, host)| drawing(slot, vec![slot], host)).collect(),
        );
        let mut steps = vec![first.clone()];
        for decode_steps in [8, 1, 3, 8, 8] {
            let mut step = first.clone();
            step.decode_steps = decode_steps;
            for sequence in &mut step.sequences {
                sequence.input = StepInput::LastSampled;
                sequence.sampling = Some(Sampling::Continue);
            }
            steps.push(step);
        }
        let outputs = pair.run(&steps)?;
        for (slot, mut host) in hosts.into_iter().enumerate() {
            let reply: Vec<_> =
                outputs.iter().flat_map(|output| output.sampled[slot].tokens.clone()).collect();
            require!(reply.len() == 29, "29 draws gave {reply:?}");
            let mut last = slot;
            for token in reply {
                follow(&mut host, &rows[last], None, token)?;
                last = token as usize;
            }
        }
    }
    Ok(())
}

/// A logit that is not finite, or nothing to draw from, is a fault of that slot alone.
pub fn faults(t: &mut Trial) -> Outcome {
    let vocabulary = 1531;
    let mut rows = vec![coarse(t, vocabulary, 1.0); vocabulary as usize];
    // The healthy slot goes on drawing token 9.
    rows.iter_mut().for_each(|row| row[9] = 20.0);
    for (row, odd) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().enumerate() {
        rows[row][t.one_of(&[0, 700, vocabulary as usize - 1])] = odd;
    }
    let mut pair = start(t, &rows)?;
    for settings in [Settings::greedy(), Settings::default()] {
        let host = Sampler::new(settings, vocabulary, &[])?;
        let mut step = Step::new(pair.plan, (0..5).map(|slot| drawing(slot, vec![slot], &host)).collect());
        step.sequences[3].mask = Some(vec![0; 48].into());
        let mut next = Step::new(pair.plan, step.sequences.clone());
        next.decode_steps = 2;
        for sequence in &mut next.sequences {
            sequence.input = StepInput::LastSampled;
            sequence.sampling = Some(Sampling::Continue);
            sequence.mask = None;
        }
        let fault = |fault| SampledTokens { tokens: Vec::new(), fault: Some(fault) };
        let healthy = |count| SampledTokens { tokens: vec![9; count], fault: None };
        let expected = [
            [vec![fault(Error::NonFinite); 3], vec![fault(Error::NoCandidate), healthy(1)]].concat(),
            [vec![SampledTokens::default(); 4], vec![healthy(2)]].concat(),
        ];
        for (output, expected) in pair.run(&[step, next])?.into_iter().zip(expected) {
            require!(output.sampled == expected, "it drew {:?}, not {expected:?}", output.sampled);
        }
    }
    Ok(())
}
