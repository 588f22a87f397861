//! Attention with a running softmax.
//!
//! A task takes a block of the queries that read one cached head, so that the head is read once for them all.
//! Where a sequence has few queries, its positions are split among tasks too, and their results merged. How
//! work is cut depends on the sequence alone, so that neither the batch nor the threads change a result.
#![allow(unsafe_code, reason = "tasks write different heads of the same rows")]

use std::ops::Range;

use weftline_kernels::{Attention, Cache, MAX_HEAD_SIZE};

use super::Table;
use super::cache::{self, Cached};
use super::float::{Lines, accumulate};
use crate::cpu::pool::{Disjoint, Pool, SCRATCH};
use crate::cpu::simd::Simd;
use crate::cpu::simd::math::{exp, reduce};
use crate::host::{Memory, PAGE, Pass, Span};

/// The most queries in a task.
const BLOCK: usize = 32;
/// The positions that are scored before the softmax catches up.
const STRETCH: usize = 4 * PAGE;
/// The most tasks that share a block's positions.
const MAX_PARTS: usize = 16;
const _: () = assert!(BLOCK * (STRETCH + MAX_HEAD_SIZE as usize) <= SCRATCH);

struct Task {
    span: usize,
    head: usize,
    /// Numbered `[row][query head]` among those of the span that read this cached head.
    queries: Range<usize>,
    positions: Range<usize>,
    /// Where its partial results go, if it has only some of the positions.
    partial: Option<usize>,
}

/// A query's softmax so far: its highest score, and the sum of `exp(score - most)`.
#[derive(Clone, Copy)]
struct Softmax {
    most: f32,
    total: f32,
}

/// Lists that are kept from one layer to the next.
#[derive(Default)]
pub struct Workspace {
    tasks: Vec<Task>,
    /// For each query of each partial task: its weighted values, then its softmax.
    partials: Vec<f32>,
}

/// One attention op in one pass.
pub struct Layer<'a> {
    pub pass: &'a Pass<'a>,
    pub op: &'a Attention,
    pub cache: Cache,
    pub pages: &'a Memory,
    pub queries: Table<'a>,
}

impl Workspace {
    pub fn attend<S: Simd, E: Cached>(&mut self, s: S, pool: &mut Pool, layer: &Layer, out: &mut [f32]) {
        let size = layer.size();
        self.share_out(layer);
        let (whole, partials) = (Disjoint::new(out), Disjoint::new(&mut self.partials));
        pool.run(self.tasks.len(), &|index, scratch| {
            let (task, (scores, sums)) = (&self.tasks[index], scratch.split_at_mut(BLOCK * STRETCH));
            let softmaxes = layer.weigh_values::<S, E>(s, task, scores, sums);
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
                    let (out, share) = (unsafe { whole.part(layer.place(task, i).1, size) }, 1.0 / total);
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
    }

    fn share_out(&mut self, layer: &Layer) {
        self.tasks.clear();
        let (group, mut used) = (layer.group(), 0);
        for (index, span) in layer.pass.spans.iter().enumerate() {
            let count = span.rows.len() * group;
            let blocks = (0..count).step_by(BLOCK).map(|first| first..count.min(first + BLOCK));
            for (head, queries) in
                (0..layer.cache.heads as usize).flat_map(|h| blocks.clone().map(move |b| (h, b)))
            {
                let seen_by = |query: usize| {
                    span.seen_by(span.rows.start + query / group, layer.op.window, layer.op.causal)
                };
                let (start, end) = (seen_by(queries.start).start, seen_by(queries.end - 1).end);
                let top = start / PAGE * PAGE;
                let length = (end - top)
                    .div_ceil(if count <= BLOCK { MAX_PARTS } else { 1 })
                    .next_multiple_of(STRETCH);
                for first in (top..end).step_by(length) {
                    let partial = (end - top > length).then_some(used);
                    used += partial.map_or(0, |_| queries.len() * (layer.size() + 2));
                    let positions = first.max(start)..end.min(first + length);
                    self.tasks.push(Task { span: index, head, queries: queries.clone(), positions, partial });
                }
            }
        }
        self.partials.resize(used.max(self.partials.len()), 0.0);
    }
}

#[inline(always)]
fn merge<'a>(partials: impl Iterator<Item = &'a [f32]> + Clone, out: &mut [f32]) {
    let size = out.len();
    let most = partials.clone().fold(f32::MIN, |most, partial| most.max(partial[size]));
    let mut total = 0.0;
    out.fill(0.0);
    for partial in partials {
        let share = (partial[size] - most).exp();
        total += share * partial[size + 1];
        out.iter_mut().zip(partial).for_each(|(out, sum)| *out += share * sum);
    }
    out.iter_mut().for_each(|out| *out /= total);
}

impl Layer<'_> {
    fn size(&self) -> usize {
        self.cache.head_size as usize
    }

    /// The query heads for each cached head.
    fn group(&self) -> usize {
        self.queries.width / (self.cache.heads * self.cache.head_size) as usize
    }

    /// The row of a task's query `i`, and where it starts among all the queries, as its result does.
    fn place(&self, task: &Task, i: usize) -> (usize, usize) {
        let (query, group) = (task.queries.start + i, self.group());
        let row = self.pass.spans[task.span].rows.start + query / group;
        (row, row * self.queries.width + (task.head * group + query % group) * self.size())
    }

    #[inline(always)]
    fn head<E: Cached>(&self, span: &Span, head: usize, position: usize) -> (&[E], &[E]) {
        cache::head(
            self.pages.page(self.op.cache, self.pass.page(span, self.cache.group, position)),
            head,
            self.size(),
        )
    }

    /// Leaves in `sums`, for each query, the values weighted by `exp(score - most)`, padded to whole panels.
    fn weigh_values<S: Simd, E: Cached>(
        &self,
        s: S,
        task: &Task,
        scores: &mut [f32],
        sums: &mut [f32],
    ) -> [Softmax; BLOCK] {
        let (span, count, size) = (&self.pass.spans[task.span], task.queries.len(), self.size());
        let (stride, last) = (size.next_multiple_of(S::PANEL), span.position + span.rows.len() - 1);
        let mut places = [(0, 0); BLOCK];
        (0..count).for_each(|i| places[i] = self.place(task, i));
        let mut softmaxes = [Softmax { most: f32::MIN, total: 0.0 }; BLOCK];
        sums[..count * stride].fill(0.0);

        for top in (task.positions.start / PAGE * PAGE..task.positions.end).step_by(STRETCH) {
            let (start, end) = (top.max(task.positions.start), task.positions.end.min(top + STRETCH));
            scores[..count * STRETCH].fill(0.0);
            // While keys are read their values are fetched, and while values are read the next keys.
            for page in (top..end).step_by(PAGE) {
                let (values, keys) = self.head::<E>(span, task.head, page);
                for token in (0..PAGE.min(end - page)).step_by(S::PANEL) {
                    let next = values[token..].as_ptr().cast();
                    let lines = Lines { elements: &keys[token..], stride: PAGE, depth: size, next };
                    let query = |i: usize| &self.queries.values[places[i].1..];
                    accumulate(s, lines, count, query, &mut scores[page - top + token..], STRETCH);
                }
            }
            vectorized!(s, {
                for i in 0..count {
                    let seen = span.seen_by(places[i].0, self.op.window, self.op.causal);
                    let seen = seen.start.clamp(start, end) - top..seen.end.clamp(start, end) - top;
                    let scores = &mut scores[i * STRETCH..][..(end - top).next_multiple_of(S::LANES)];
                    softmaxes[i].absorb(s, scores, self.op.scale, seen, &mut sums[i * stride..][..stride]);
                }
            });
            // Only positions in the task are read: the rest of a page may hold anything, even NaN.
            for page in (top..end).step_by(PAGE) {
                let (first, values) = (page.max(start), self.head::<E>(span, task.head, page).0);
                let next_keys = self.head::<E>(span, task.head, last.min(page + STRETCH)).1;
                for dimension in (0..size).step_by(S::PANEL) {
                    let elements = &values[(first - page) * size + dimension..];
                    let next = next_keys[dimension..].as_ptr().cast();
                    let lines = Lines { elements, stride: size, depth: end.min(page + PAGE) - first, next };
                    let weights = |i: usize| &scores[i * STRETCH + first - top..];
                    accumulate(s, lines, count, weights, &mut sums[dimension..], stride);
                }
            }
        }
        softmaxes
    }
}

impl Softmax {
    /// Turns `scores` into weights, zero outside `seen`, and rescales the earlier `sums` to match.
    #[inline(always)]
    fn absorb<S: Simd>(
        &mut self,
        s: S,
        scores: &mut [f32],
        scale: f32,
        seen: Range<usize>,
        sums: &mut [f32],
    ) {
        for scores in scores.chunks_exact_mut(S::LANES) {
            s.store(scores, s.mul(s.load(scores), s.splat(scale)));
        }
        scores[..seen.start].fill(f32::NEG_INFINITY);
        scores[seen.end..].fill(f32::NEG_INFINITY);
        let mut most = s.splat(self.most);
        for scores in scores.chunks_exact(S::LANES) {
            most = s.max(most, s.load(scores));
        }
        let most = reduce(s, most, |a, b| if a > b { a } else { b });
        let (fade, mut total) = (exp(s, s.splat(self.most - most)), s.splat(0.0));
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weights = exp(s, s.sub(s.load(scores), s.splat(most)));
            s.store(scores, weights);
            total = s.add(total, weights);
        }
        for sums in sums.chunks_exact_mut(S::LANES) {
            s.store(sums, s.mul(s.load(sums), fade));
        }
        *self = Self { most, total: self.total * reduce(s, fade, |a, _| a) + reduce(s, total, |a, b| a + b) };
    }
}
