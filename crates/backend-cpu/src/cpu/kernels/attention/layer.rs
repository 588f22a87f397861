//! The work of one task.

use super::softmax::Softmax;
use super::{BLOCK, Runs, STRETCH, Task};
use crate::cpu::kernels::Table;
use crate::cpu::kernels::cache::{Plane, Source};
use crate::cpu::simd::Simd;
use crate::host::{PAGE, Span};

/// One attention op in one pass.
pub struct Layer<'a> {
    pub queries: Table<'a>,
    pub scale: f32,
    pub window: Option<u32>,
    pub causal: bool,
    pub recent: Source<'a>,
    /// Their count and their queries.
    pub sinks: Option<(usize, Table<'a>)>,
    pub older: Option<Source<'a>>,
}

impl<'a> Layer<'a> {
    /// Causal attention to one cache.
    pub fn new(queries: Table<'a>, recent: Source<'a>, scale: f32, window: Option<u32>) -> Self {
        Self { queries, scale, window, causal: true, recent, sinks: None, older: None }
    }

    pub(super) fn size(&self) -> usize {
        self.recent.cache.head_size as usize
    }

    /// The query heads for each cached head.
    pub(super) fn group(&self) -> usize {
        self.queries.width / self.recent.cache.width() as usize
    }

    /// The row of a task's query `i`, and where it starts among all the queries, as its result does.
    pub(super) fn place(&self, task: &Task, i: usize) -> (usize, usize) {
        let query = task.queries.start + i;
        let group = self.group();
        let row = self.recent.pass.spans[task.span].rows.start + query / group;
        (row, row * self.queries.width + (task.head * group + query % group) * self.size())
    }

    #[inline(always)]
    pub(super) fn seen_by(&self, span: &Span, row: usize) -> Runs {
        let recent = span.seen_by(row, self.window, self.causal);
        let count = self.sinks.map_or(0, |sinks| sinks.0);
        let older = match (&self.older, self.window) {
            (Some(_), Some(lag)) => count + lag as usize..count.max(recent.start) + lag as usize,
            _ => 0..0,
        };
        [0..count.min(recent.start), older, recent]
    }

    /// Leaves in `sums`, for each query, the values weighted by `exp(score - most)`, padded to whole panels.
    pub(super) fn weigh_values<S: Simd>(
        &self,
        s: S,
        task: &Task,
        sums: &mut [f32],
        scratch: &mut [f32],
    ) -> [Softmax; BLOCK] {
        let span = &self.recent.pass.spans[task.span];
        let count = task.queries.len();
        let size = self.size();
        let stride = size.next_multiple_of(S::PANEL);
        let last = span.position + span.rows.len() - 1;
        let (scores, decoded) = scratch.split_at_mut(BLOCK * STRETCH);
        let mut places = [(0, 0); BLOCK];
        (0..count).for_each(|i| places[i] = self.place(task, i));
        let mut softmaxes = [Softmax { most: f32::MIN, total: 0.0 }; BLOCK];
        sums[..count * stride].fill(0.0);

        let sources = [
            (&self.recent, self.sinks.map_or(self.queries, |sinks| sinks.1)),
            (self.older.as_ref().unwrap_or(&self.recent), self.queries),
            (&self.recent, self.queries),
        ];
        for (run, positions) in task.runs.iter().enumerate().filter(|(_, positions)| !positions.is_empty()) {
            let (source, queries) = sources[run];
            for top in (positions.start / PAGE * PAGE..positions.end).step_by(STRETCH) {
                let start = top.max(positions.start);
                let end = positions.end.min(top + STRETCH);
                scores[..count * STRETCH].fill(0.0);
                // While keys are read their values are fetched, and while values are read the next keys.
                for page in (top..end).step_by(PAGE) {
                    let next = source.plane(span, task.head, Plane::Values, page);
                    let keys = source.tile(s, span, (task.head, Plane::Keys, page), next, decoded);
                    for token in (0..PAGE.min(end - page)).step_by(S::PANEL) {
                        let query = |i: usize| &queries.values[places[i].1..];
                        keys.accumulate(
                            s,
                            (0..size, token),
                            count,
                            query,
                            &mut scores[page - top + token..],
                            STRETCH,
                        );
                    }
                }
                vectorized!(s, {
                    for i in 0..count {
                        let seen = &self.seen_by(span, places[i].0)[run];
                        let seen = seen.start.clamp(start, end) - top..seen.end.clamp(start, end) - top;
                        let scores = &mut scores[i * STRETCH..][..(end - top).next_multiple_of(S::LANES)];
                        softmaxes[i].absorb(s, scores, self.scale, seen, &mut sums[i * stride..][..stride]);
                    }
                });
                // Only positions in the task count: the rest of a page may hold anything, even NaN.
                for page in (top..end).step_by(PAGE) {
                    let next = source.plane(span, task.head, Plane::Keys, last.min(page + STRETCH));
                    let values = source.tile(s, span, (task.head, Plane::Values, page), next, decoded);
                    let tokens = page.max(start) - page..PAGE.min(end - page);
                    for dimension in (0..size).step_by(S::PANEL) {
                        let weights = |i: usize| &scores[i * STRETCH + page - top + tokens.start..];
                        values.accumulate(
                            s,
                            (tokens.clone(), dimension),
                            count,
                            weights,
                            &mut sums[dimension..],
                            stride,
                        );
                    }
                }
            }
        }
        softmaxes
    }
}
