//! Attention with a running softmax.
//!
//! A task takes a block of the queries that read one cached head, so that the head is read once for them all.
//! Where a sequence has few queries, its positions are split among tasks too, and their results merged. How
//! work is cut depends on the sequence alone, so that neither the batch nor the threads change a result.
#![allow(unsafe_code, reason = "tasks write different heads of the same rows")]

mod layer;
mod softmax;

pub use layer::Layer;

use std::ops::Range;

use weftline_kernels::{MAX_HEAD_SIZE, Result};

use super::at_least;
use crate::cpu::pool::{Disjoint, Pool, SCRATCH};
use crate::cpu::simd::Simd;
use crate::host::PAGE;
use softmax::{Softmax, merge};

/// The most queries in a task.
const BLOCK: usize = 32;
/// The positions that are scored before the softmax catches up.
const STRETCH: usize = 4 * PAGE;
/// Positions are split until one sequence has this many tasks for each cached head.
const MAX_PARTS: usize = 16;
const SUMS: usize = BLOCK * MAX_HEAD_SIZE as usize;
const _: () = assert!(SUMS + BLOCK * STRETCH + PAGE * MAX_HEAD_SIZE as usize <= SCRATCH);

/// Where the positions that a row sees are stored: the sinks, those of the older cache, and the window.
type Runs = [Range<usize>; 3];

struct Task {
    span: usize,
    head: usize,
    /// Numbered `[row][query head]` among those of the span that read this cached head.
    queries: Range<usize>,
    runs: Runs,
    /// Where its partial results go, if it has only some of the positions.
    partial: Option<usize>,
}

/// Lists that are kept from one layer to the next.
#[derive(Default)]
pub struct Workspace {
    tasks: Vec<Task>,
    /// For each query of each partial task: its weighted values, then its softmax.
    partials: Vec<f32>,
}

impl Workspace {
    pub fn attend<S: Simd>(&mut self, s: S, pool: &mut Pool, layer: &Layer, out: &mut [f32]) -> Result<()> {
        let size = layer.size();
        self.share_out(layer)?;
        let whole = Disjoint::new(out);
        let partials = Disjoint::new(&mut self.partials);
        pool.run(self.tasks.len(), &|index, scratch| {
            let task = &self.tasks[index];
            let (sums, scratch) = scratch.split_at_mut(SUMS);
            let softmaxes = layer.weigh_values(s, task, sums, scratch);
            let sums = sums.chunks(size.next_multiple_of(S::PANEL)).map(|sums| &sums[..size]);
            for (i, (sums, Softmax { most, total })) in
                sums.zip(softmaxes).take(task.queries.len()).enumerate()
            {
                if let Some(start) = task.partial {
                    // SAFETY: `share_out` gave each partial task a range of its own.
                    let partial = unsafe { partials.part(start + i * (size + 2), size + 2) };
                    partial[..size].copy_from_slice(sums);
                    partial[size..].copy_from_slice(&[most, total]);
                } else {
                    // SAFETY: a task that is not partial is the only one with its queries.
                    let out = unsafe { whole.part(layer.place(task, i).1, size) };
                    let share = 1.0 / total;
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * share);
                }
            }
        });
        let same_queries = |a: &Task, b: &Task| (a.span, a.head, &a.queries) == (b.span, b.head, &b.queries);
        for parts in self.tasks.chunk_by(same_queries).filter(|parts| parts.len() > 1) {
            for i in 0..parts[0].queries.len() {
                let starts = parts.iter().filter_map(|part| part.partial);
                let partials = starts.map(|start| &self.partials[start + i * (size + 2)..][..size + 2]);
                vectorized!(s, merge(partials, &mut out[layer.place(&parts[0], i).1..][..size]));
            }
        }
        Ok(())
    }

    fn share_out(&mut self, layer: &Layer) -> Result<()> {
        self.tasks.clear();
        let group = layer.group();
        let mut used = 0;
        for (index, span) in layer.recent.pass.spans.iter().enumerate() {
            let count = span.rows.len() * group;
            let blocks = (0..count).step_by(BLOCK).map(|first| first..count.min(first + BLOCK));
            for (head, queries) in
                (0..layer.recent.cache.heads as usize).flat_map(|h| blocks.clone().map(move |b| (h, b)))
            {
                let [first, last] = [queries.start, queries.end - 1]
                    .map(|query| layer.seen_by(span, span.rows.start + query / group));
                let all: Runs = std::array::from_fn(|run| first[run].start..last[run].end);
                // Parts begin on pages. Each takes the same share of every run.
                let top = |run: &Range<usize>| run.start / PAGE * PAGE;
                let longest = all.iter().map(|run| run.end - top(run)).fold(0, usize::max);
                let parts = (MAX_PARTS / count.div_ceil(BLOCK)).max(1);
                let length = longest.div_ceil(parts).next_multiple_of(STRETCH);
                for offset in (0..longest).step_by(length) {
                    let partial = (longest > length).then_some(used);
                    used += partial.map_or(0, |_| queries.len() * (layer.size() + 2));
                    let runs = all
                        .each_ref()
                        .map(|run| run.start.max(top(run) + offset)..run.end.min(top(run) + offset + length));
                    self.tasks.push(Task { span: index, head, queries: queries.clone(), runs, partial });
                }
            }
        }
        at_least(&mut self.partials, used).map(drop)
    }
}
