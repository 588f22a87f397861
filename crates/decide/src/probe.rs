//! Evaluates the prompts of one state: what they share once, and the rest as a batch.

use weftline_engine::{self as engine, ReadoutRequest};

use crate::decider::QueueShare;
use crate::error::refuse;
use crate::labels::Spelling;
use crate::math::log_sum_exp;
use crate::{Decider, Prompt, Result};

/// What to read from one prompt.
pub(crate) struct Probe {
    pub prompt: Prompt,
    /// Where hidden states are wanted.
    pub marks: Vec<u32>,
    /// The replies whose probabilities are wanted.
    pub spellings: Vec<Spelling>,
}

/// What was read, in the order of the probe's marks and spellings.
#[derive(Clone, Default)]
pub(crate) struct Reading {
    pub hidden: Vec<Vec<f32>>,
    pub logs: Vec<f64>,
}

impl Probe {
    /// The context that it needs.
    pub fn length(&self) -> usize {
        self.prompt.ids.len()
            + self.spellings.iter().map(|s| s.ids.len()).filter(|&n| n > 1).max().unwrap_or(0)
    }

    fn positions(&self) -> impl Iterator<Item = u32> {
        let last = self.prompt.ids.len().saturating_sub(1) as u32;
        self.marks.iter().copied().chain((!self.spellings.is_empty()).then_some(last))
    }

    /// The prompt's own pass, then one for each spelling that is longer than a token.
    fn passes(&self) -> impl Iterator<Item = Option<usize>> {
        let longer = (0..self.spellings.len()).filter(|&index| self.spellings[index].ids.len() > 1);
        [None].into_iter().chain(longer.map(Some))
    }
}

/// The reading of each probe, and the number of tokens evaluated for their prompts.
pub(crate) async fn read(
    decider: &Decider,
    probes: &[Probe],
    share: QueueShare,
) -> Result<(Vec<Reading>, usize)> {
    let engine = &decider.engine;
    if probes.iter().any(|probe| probe.prompt.ids.is_empty()) {
        return refuse("state", "has no tokens, and the profile adds none; give some text");
    }
    let mut passes = Vec::new();
    for (index, probe) in probes.iter().enumerate() {
        passes.extend(probe.passes().map(|spelling| (index, spelling)));
    }
    let shared = shared_prefix(probes);
    let snapshot = match passes.len() > 1 && !shared.is_empty() {
        true => Some(engine.snapshot(engine::Prompt::new(shared).exact(decider.exact))?.await?),
        false => None,
    };
    let request = |&(index, spelling): &(usize, Option<usize>)| {
        let probe = &probes[index];
        let reply = spelling.map_or(&[][..], |spelling| &probe.spellings[spelling].ids);
        let mut prompt = engine::Prompt::new([&probe.prompt.ids, reply].concat()).exact(decider.exact);
        if let Some(snapshot) = &snapshot {
            prompt = prompt.snapshot(snapshot);
        }
        let start = probe.prompt.ids.len() as u32;
        match spelling {
            // The first token's probability comes from the prompt's own pass.
            Some(_) => ReadoutRequest::scores(prompt, start..start + reply.len() as u32 - 1),
            None => ReadoutRequest::new(prompt, probe.positions())
                .hidden(!probe.marks.is_empty())
                .logits(!probe.spellings.is_empty())
                .last_logits(),
        }
    };

    let mut readings = vec![Reading::default(); probes.len()];
    for wave in passes.chunks(share.passes) {
        let tasks = engine.readout_all(wave.iter().map(request).collect::<Vec<_>>())?;
        for (&(index, spelling), task) in wave.iter().zip(tasks) {
            let probe = &probes[index];
            let reading = &mut readings[index];
            let mut readout = task.await?;
            if let Some(spelling) = spelling {
                reading.logs[spelling] += readout.scores.iter().copied().map(f64::from).sum::<f64>();
                continue;
            }
            if let Some(logits) = readout.logits.last() {
                reading.logs = first_token_logs(logits, &probe.spellings)?;
            }
            readout.hidden.truncate(probe.marks.len());
            reading.hidden = readout.hidden;
        }
    }
    let own = probes.iter().filter_map(|probe| Some(probe.positions().max()? as usize + 1 - shared.len()));
    Ok((readings, shared.len() + own.sum::<usize>()))
}

/// The longest prefix that all prompts share and that ends before any position to be read.
fn shared_prefix(probes: &[Probe]) -> &[u32] {
    let first_read = probes.iter().flat_map(Probe::positions).min().unwrap_or(0) as usize;
    let first = probes.first().map_or(&[][..], |probe| &probe.prompt.ids[..first_read]);
    probes.iter().fold(first, |shared, probe| {
        &shared[..shared.iter().zip(&probe.prompt.ids).take_while(|(a, b)| a == b).count()]
    })
}

fn first_token_logs(logits: &[f32], spellings: &[Spelling]) -> Result<Vec<f64>> {
    let total = log_sum_exp(logits.iter().copied().map(f64::from));
    let log = |token: u32| match logits.get(token as usize) {
        Some(&logit) => Ok(f64::from(logit) - total),
        None => Err(engine::Error::Token { token, vocabulary: logits.len() as u32 }.into()),
    };
    spellings.iter().map(|spelling| log(spelling.ids[0])).collect()
}
