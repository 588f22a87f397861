//! Attention. Rows of finished lanes come out as zeros.

use weftline_kernels::{Attention, BasisAttention, KvCache};

use super::Scope;
use super::rowwise::{dot, softmax, turn};
use crate::host::Memory;

/// The row of queries that scores a position, and that position's keys and then values.
type Seen<'a> = (&'a [f32], &'a Vec<f32>);

fn attend(cache: KvCache, scale: f32, seen: &[Seen], out: &mut [f32]) {
    let size = cache.head_size as usize;
    let width = cache.width() as usize;
    let group = out.len() / width;
    for (head, out) in out.chunks_mut(size).enumerate() {
        let key = head / group * size;
        let score = |(queries, entry): &Seen| {
            f64::from(scale) * dot(&queries[head * size..][..size], &entry[key..][..size])
        };
        let mut sums = vec![0.0; size];
        for (share, (_, entry)) in softmax(&seen.iter().map(score).collect::<Vec<_>>()).iter().zip(seen) {
            sums.iter_mut()
                .zip(&entry[width + key..])
                .for_each(|(sum, &value)| *sum += share * f64::from(value));
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum as f32);
    }
}

impl Scope<'_> {
    pub fn attention(&self, op: &Attention, memory: &Memory, out: &mut [f32]) {
        let width = self.width(op.queries);
        let (count, sink_queries) =
            op.policy.sinks.map_or((0, op.queries), |sinks| (sinks.count as usize, sinks.queries));
        for span in self.pass.spans {
            let recent_for = |row| span.seen_by(row, op.policy.window, op.causal);
            let first = recent_for(span.rows.start);
            let last = recent_for(span.rows.end - 1);
            let read = |id, position| self.entry(id, span, position, memory);
            let sinks: Vec<_> = (0..count.min(last.start)).map(|j| read(op.cache, j)).collect();
            let older: Vec<_> = match (op.policy.older, op.policy.window) {
                (Some(older), Some(window)) => {
                    (count..last.start).map(|j| read(older, j + window as usize)).collect()
                }
                _ => Vec::new(),
            };
            let recent: Vec<_> = (first.start..last.end).map(|j| read(op.cache, j)).collect();
            for row in span.rows.clone() {
                let window = recent_for(row);
                let queries = self.row(op.queries, row);
                let sinks = sinks.iter().take(window.start).map(|entry| (self.row(sink_queries, row), entry));
                let older = older.iter().take(window.start.saturating_sub(count));
                let recent = &recent[window.start - first.start..window.end - first.start];
                let seen: Vec<_> = sinks.chain(older.chain(recent).map(|entry| (queries, entry))).collect();
                attend(self.cache(op.cache), op.scale, &seen, &mut out[row * width..][..width]);
            }
        }
    }

    pub fn basis_attention(&self, op: &BasisAttention, memory: &Memory, out: &mut [f32]) {
        let cache = self.cache(op.basis.cache);
        let width = self.width(op.queries);
        for span in self.pass.spans {
            let rebuild = |position| {
                let mut entry = self.basis_entry(op.basis, span, position, memory);
                if let Some(rotation) = op.rotation {
                    let keys = &mut entry[..cache.width() as usize];
                    let frequencies = self.floats(rotation.frequencies);
                    let turned = turn(rotation, keys, cache.head_size, frequencies, position as u32);
                    keys.iter_mut().zip(turned).for_each(|(key, turned)| *key = turned as f32);
                }
                entry
            };
            let oldest = span.seen_by(span.rows.start, op.window, true).start;
            let entries: Vec<_> = (oldest..span.position + span.rows.len()).map(rebuild).collect();
            for row in span.rows.clone() {
                let positions = span.seen_by(row, op.window, true);
                let seen: Vec<_> =
                    positions.map(|j| (self.row(op.queries, row), &entries[j - oldest])).collect();
                attend(cache, op.scale, &seen, &mut out[row * width..][..width]);
            }
        }
    }
}
