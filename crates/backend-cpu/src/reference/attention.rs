//! Softmax attention. The rows of finished slots are zeros.

use weftline_kernels::{Attention, KvCache};

use super::OpContext;
use super::rowwise::{dot, softmax};
use crate::host::Memory;

/// One position that a token attends to.
pub struct Attended<'a> {
    /// The token's row of the queries that score this position.
    pub queries: &'a [f32],
    /// The position's keys, and then its values.
    pub entry: &'a [f32],
}

/// Computes every head of one token's attention over `positions`.
pub fn attend(cache: KvCache, scale: f32, positions: &[Attended], out: &mut [f32]) {
    let head_size = cache.head_size as usize;
    let width = cache.width() as usize;
    let queries_per_kv_head = out.len() / width;
    for (head, out) in out.chunks_mut(head_size).enumerate() {
        let kv_start = head / queries_per_kv_head * head_size;
        let mut scores = Vec::with_capacity(positions.len());
        for position in positions {
            let query = &position.queries[head * head_size..][..head_size];
            let key = &position.entry[kv_start..][..head_size];
            scores.push(f64::from(scale) * dot(query, key));
        }
        let mut sums = vec![0.0; head_size];
        for (probability, position) in softmax(&scores).iter().zip(positions) {
            for (sum, &value) in sums.iter_mut().zip(&position.entry[width + kv_start..]) {
                *sum += probability * f64::from(value);
            }
        }
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = sum as f32;
        }
    }
}

impl OpContext<'_> {
    pub fn attention(&self, op: &Attention, memory: &Memory, out: &mut [f32]) {
        let width = self.width(op.queries);
        let policy = &op.policy;
        let sink_queries = policy.sinks.map_or(op.queries, |sinks| sinks.queries);
        for span in self.pass.spans {
            // Dequantize each position that any token of the sequence sees, once.
            let first = span.visible(span.rows.start, policy, op.causal);
            let last = span.visible(span.rows.end - 1, policy, op.causal);
            let read = |cache, position| self.entry(cache, span, position, memory);
            let sinks: Vec<_> = last.sinks.map(|j| read(op.cache, j)).collect();
            let older: Vec<_> = match policy.older {
                Some(cache) => last.older.map(|j| read(cache, j + policy.older_lag())).collect(),
                None => Vec::new(),
            };
            let oldest = first.recent.start;
            let recent: Vec<_> = (oldest..last.recent.end).map(|j| read(op.cache, j)).collect();

            for row in span.rows.clone() {
                let visible = span.visible(row, policy, op.causal);
                let queries = self.row(op.queries, row);
                let mut positions = Vec::new();
                for entry in &sinks[visible.sinks] {
                    positions.push(Attended { queries: self.row(sink_queries, row), entry });
                }
                for entry in &older[..visible.older.len()] {
                    positions.push(Attended { queries, entry });
                }
                for j in visible.recent {
                    positions.push(Attended { queries, entry: &recent[j - oldest] });
                }
                attend(self.cache(op.cache), op.scale, &positions, &mut out[row * width..][..width]);
            }
        }
    }
}
