//! Collects logits, hidden states and scores at chosen positions.

use std::ops::Range;

use super::logits::{check_finite, log_sum_exp};
use crate::runtime::api::Model;
use crate::{Error, Prompt, Readout, ReadoutRequest, Result, Usage};

pub(crate) struct Reader {
    /// As the caller gave them.
    asked: Vec<u32>,
    /// Ascending and distinct. `found` is in this order.
    positions: Vec<u32>,
    /// The token after each of `positions`, if they are scored.
    targets: Vec<u32>,
    /// How many of `positions` have been read.
    done: usize,
    found: Readout,
    keeps_logits: bool,
    last_logits: bool,
    pub reads_hidden: bool,
    pub token_by_token: bool,
}

impl Reader {
    /// The prompt comes back cut after the last position, since nothing later can change a result.
    pub fn new(request: ReadoutRequest, model: &Model) -> Result<(Prompt, Self)> {
        let ReadoutRequest {
            mut prompt,
            positions: asked,
            logits,
            last_logits,
            hidden,
            scores,
            token_by_token,
        } = request;
        let mut positions = asked.clone();
        positions.sort_unstable();
        positions.dedup();
        let end = prompt.ids.len() as u32 - u32::from(scores);
        let last = match positions.last() {
            None => return Err(Error::Invalid("a readout needs at least one position".into())),
            Some(&position) if position >= end => return Err(Error::Position { position, end }),
            Some(&last) => last,
        };
        if hidden && model.hidden_size == 0 {
            return Err(Error::Invalid("this model gives no hidden states; read only its logits".into()));
        }
        let targets = positions.iter().filter(|_| scores).map(|&at| prompt.ids[at as usize + 1]).collect();
        prompt.ids.truncate(last as usize + 1);
        let (found, keeps_logits, reads_hidden) = (Readout::default(), logits, hidden);
        Ok((
            prompt,
            Self {
                asked,
                positions,
                targets,
                done: 0,
                found,
                keeps_logits,
                last_logits,
                reads_hidden,
                token_by_token,
            },
        ))
    }

    pub fn reads_logits(&self) -> bool {
        self.keeps_logits || !self.targets.is_empty()
    }

    /// The first position that has not been read. No cache can stand in for it.
    pub fn next_position(&self) -> Option<u32> {
        self.positions.get(self.done).copied()
    }

    /// The unread positions within `range`.
    pub fn within(&self, range: Range<u32>) -> &[u32] {
        let unread = &self.positions[self.done..];
        &unread[unread.partition_point(|&at| at < range.start)..unread.partition_point(|&at| at < range.end)]
    }

    /// Takes the rows of the next position. A row that was not asked for may hold anything.
    pub fn take(&mut self, logits: &[f32], hidden: &[f32]) -> Result<()> {
        if self.reads_logits() {
            check_finite(logits)?;
        }
        if self.keeps_logits && (!self.last_logits || self.done + 1 == self.positions.len()) {
            self.found.logits.push(logits.to_vec());
        }
        if let Some(&target) = self.targets.get(self.done) {
            self.found.scores.push((f64::from(logits[target as usize]) - log_sum_exp(logits)) as f32);
        }
        if self.reads_hidden {
            check_finite(hidden)?;
            self.found.hidden.push(hidden.to_vec());
        }
        self.done += 1;
        Ok(())
    }

    pub fn into_readout(mut self, usage: Usage) -> Readout {
        let Readout { logits, hidden, scores, .. } = std::mem::take(&mut self.found);
        Readout {
            logits: if self.last_logits { logits } else { self.as_asked(logits) },
            hidden: self.as_asked(hidden),
            scores: self.as_asked(scores),
            usage,
        }
    }

    fn as_asked<T: Clone>(&self, rows: Vec<T>) -> Vec<T> {
        if rows.is_empty() || self.asked == self.positions {
            return rows;
        }
        self.asked.iter().map(|at| rows[self.positions.partition_point(|other| other < at)].clone()).collect()
    }
}
