//! Verifying drafts gives the tokens of plain decoding, whatever was drafted.

use std::sync::Arc;

use weftline_kernels::{
    Format, MAX_DRAFTS, Op, Pairing, Precision, Rope, SampledTokens, Sampling, Sequence, Step,
};
use weftline_sampling::Sampler;

use super::decoding::{prompted, repeated};
use super::layers::{Kind, frequencies, small};
use super::sample::any_sampler;
use crate::model::{POISON, TOKENS};
use crate::pair::Pair;
use crate::strand::Strand;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial, require};

/// How many drafts there are, and how many of them come before a wrong one.
const DRAFTS: [(u32, u32); 9] =
    [(7, 7), (7, 3), (7, 0), (MAX_DRAFTS, MAX_DRAFTS), (0, 0), (1, 1), (1, 0), (MAX_DRAFTS, 14), (3, 2)];
/// Steps of eight repeats that draw more than any case needs, and the positions that it then takes.
const PLAIN_STEPS: usize = 11;
const LENGTH: u32 = 160;

/// What `prompts` are answered with by plain decoding, on the backend.
pub fn plain_replies<const N: usize>(
    pair: &mut Pair,
    prompts: &[(Vec<u32>, Arc<Sampler>); N],
    steps: usize,
) -> Outcome<[Vec<u32>; N]> {
    let mut strands = pair.strands([LENGTH; N])?;
    let mut all = Vec::new();
    let first = strands
        .iter_mut()
        .zip(prompts)
        .map(|(strand, (ids, sampler))| prompted(strand, ids, sampler, vec![]));
    all.push(Step::new(pair.plan, first.collect()));
    all.extend(vec![repeated(pair, &strands.each_ref(), 8); steps]);
    let outputs = pair.run(&all)?;
    let replies = std::array::from_fn(|index| {
        outputs.iter().flat_map(|output| output.sampled[index].tokens.clone()).collect::<Vec<_>>()
    });
    let draws = 1 + 8 * steps;
    require!(replies.iter().all(|reply| reply.len() == draws), "{draws} draws gave {replies:?}");
    Ok(replies)
}

/// A sequence whose whole text is known beforehand.
struct Speaker {
    strand: Strand,
    sampler: Arc<Sampler>,
    /// The prompt, then the plain reply.
    text: Vec<u32>,
    prompt: usize,
    /// The index of the stop token in `text`.
    last: usize,
    stop: Vec<u32>,
}

/// A sequence, and what it must draw.
type Turn = (Sequence, Vec<u32>);

impl Speaker {
    /// The index of the token that it consumes next.
    fn at(&self) -> usize {
        self.strand.length as usize
    }

    /// Makes a token of its reply, from about the `place`th on, a stop token.
    fn stop_near(&mut self, place: usize) {
        let token = self.text[self.prompt + place];
        self.last =
            self.prompt + self.text[self.prompt..].iter().take_while(|&&other| other != token).count();
        self.stop.push(token);
    }

    fn utter(&mut self, count: u32) -> Vec<u32> {
        let tokens = self.text[self.at() + 1..=self.last.min(self.at() + count as usize)].to_vec();
        self.strand.length += tokens.len() as u32;
        tokens
    }

    /// Some of its prompt, though never the last token.
    fn prefill(&mut self) -> Turn {
        let end = (self.at() + 9).min(self.prompt - 1);
        (self.strand.feed(&self.text[self.at()..end]), Vec::new())
    }

    fn decode(&mut self, decode_steps: u32) -> Turn {
        (self.strand.decode(), self.utter(decode_steps))
    }

    /// The drafts after the wrong one are right again, and the wrong one is a stop token if it can be.
    fn verify(&mut self, (drafts, right): (u32, u32)) -> Turn {
        let mut ids = self.text[self.at()..][..=drafts as usize].to_vec();
        if let Some(wrong) = ids.get_mut(right as usize + 1) {
            let unsaid = self.stop.iter().find(|&token| token != wrong);
            *wrong = unsaid.copied().unwrap_or((*wrong + 1) % self.sampler.vocabulary());
        }
        let mut sequence = self.strand.clone().feed(&ids);
        let stop = self.stop.clone();
        let is_first = self.at() + 1 == self.prompt;
        sequence.sampling = Some(if is_first {
            Sampling::Start { sampler: self.sampler.clone(), stop }
        } else {
            Sampling::Continue
        });
        sequence.verify = true;
        (sequence, self.utter(right + 1))
    }
}

fn speakers<const N: usize>(t: &mut Trial, pair: &mut Pair, vocabulary: u32) -> Outcome<Vec<Speaker>> {
    let mut prompts = Vec::new();
    for length in [1, 25, 4, 12].into_iter().take(N) {
        let ids: Vec<_> = (0..length).map(|_| t.within(0..vocabulary)).collect();
        let sampler = Arc::new(any_sampler(t, vocabulary, &ids, true)?);
        prompts.push((ids, sampler));
    }
    let prompts: [_; N] = std::array::from_fn(|index| prompts[index].clone());
    let replies = plain_replies(pair, &prompts, PLAIN_STEPS)?;
    let speaker = |((strand, (prompt, sampler)), reply): ((_, (Vec<u32>, _)), Vec<u32>)| {
        let stop = (0..vocabulary).filter(|token| !reply.contains(token)).take(1).collect();
        let text = [&prompt[..], &reply].concat();
        Speaker { strand, sampler, prompt: prompt.len(), last: text.len() - 1, text, stop }
    };
    // This poisons what the plain replies left in the caches.
    Ok(pair.strands([LENGTH; N])?.into_iter().zip(prompts).zip(replies).map(speaker).collect())
}

/// Submits a step for each list of turns, with its number of repeats.
fn check(pair: &mut Pair, steps: Vec<(Vec<Turn>, u32)>) -> Outcome {
    let step = |(turns, decode_steps): &(Vec<Turn>, u32)| {
        let mut step = Step::new(pair.plan, turns.iter().map(|(sequence, _)| sequence.clone()).collect());
        step.decode_steps = *decode_steps;
        step
    };
    let outputs = pair.check(&steps.iter().map(step).collect::<Vec<_>>())?;
    for ((turns, _), output) in steps.into_iter().zip(outputs) {
        let expected: Vec<_> =
            turns.into_iter().map(|(_, tokens)| SampledTokens { tokens, fault: None }).collect();
        require!(output.sampled == expected, "it drew {:?}, but plain decoding {expected:?}", output.sampled);
    }
    Ok(())
}

/// A model whose logits depend on a row's token and position alone, so that a slot's length shows.
fn positional(t: &mut Trial, vocabulary: u32) -> Outcome<Pair> {
    let mut model = t.model();
    model.limit_rows(64);
    let table = model.table(Format::F32, 8, vocabulary.max(POISON[1] + 1), 1.5)?;
    let x = model.push(Op::Embed { table })?;
    let frequencies = frequencies(&mut model, 4)?;
    let x = model.push(Op::Rope(Rope::new(x, 8, frequencies, Pairing::Halves)))?;
    let x = model.push(Op::Select { x })?;
    let logits = model.linear(x, Format::F32, vocabulary, false)?;
    model.sample(logits)?;
    t.start(&model, Precision::Exact, Tolerance::CHAIN)
}

/// Full, partial and no acceptance, each followed in the same submission by steps that only the slot can place.
pub fn acceptance(t: &mut Trial) -> Outcome {
    let mut pair = positional(t, 19)?;
    let mut speaker = speakers::<1>(t, &mut pair, 19)?.remove(0);
    DRAFTS.into_iter().try_for_each(|drafts| {
        let decode_steps = t.within(1..3);
        check(
            &mut pair,
            vec![(vec![speaker.verify(drafts)], 1), (vec![speaker.decode(decode_steps)], decode_steps)],
        )
    })
}

/// Four sequences prefill, verify and decode side by side. With `stops`, three meet a stop token on the way.
fn crowd(t: &mut Trial, mut pair: Pair, vocabulary: u32, stops: bool) -> Outcome {
    let mut speakers = speakers::<4>(t, &mut pair, vocabulary)?;
    if stops {
        speakers.iter_mut().zip([4, 0, 9]).for_each(|(speaker, place)| speaker.stop_near(place));
    }
    for round in 0..5 {
        let mut turn = |speaker: &mut Speaker| match speaker.at() + 1 {
            next if next < speaker.prompt => speaker.prefill(),
            next if next > speaker.last || (next > speaker.prompt && t.within(0..4) == 0) => {
                speaker.decode(1)
            }
            _ => speaker.verify(if round == 0 { DRAFTS[0] } else { t.one_of(&DRAFTS) }),
        };
        check(&mut pair, vec![(speakers.iter_mut().map(&mut turn).collect(), 1)])?;
    }
    // The rejected rows must have left no trace.
    let mut strands: Vec<_> = speakers.into_iter().map(|speaker| speaker.strand).collect();
    pair.advance(&mut strands, &[1; 4])
}

pub fn mixed(t: &mut Trial, vocabulary: u32, stops: bool) -> Outcome {
    let pair = positional(t, vocabulary)?;
    crowd(t, pair, vocabulary, stops)
}

pub fn rollback(t: &mut Trial) -> Outcome {
    let model = small(t, Kind::Dense)?;
    let pair = t.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    crowd(t, pair, TOKENS, false)
}
