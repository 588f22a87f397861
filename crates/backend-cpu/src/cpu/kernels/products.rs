//! Shares a group of products among the threads, and finishes each panel: bias, gate and residual.
//!
//! An *entry* is one row of one result: a token's, or with experts a token's for one of its choices.
#![allow(unsafe_code, reason = "tasks write different columns of the same rows")]

use std::ops::Range;

use weftline_kernels::{Activation, Format, Precision, Result};

use super::int8::{self, Rounded};
use super::panel::{self, DECODED, Inputs};
use super::{Table, at_least};
use crate::cpu::layout::RUN;
use crate::cpu::pool::{Disjoint, Pool, SCRATCH};
use crate::cpu::simd::math::{activate, load_some, store_some};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::weights::Matrix;

/// The entries that meet a panel before the next panel is read. Their inputs stay in the second-level cache.
const BATCH: usize = 128;
const SUMS: usize = BATCH * 2 * MAX_LANES;
const _: () = assert!(2 * SUMS + DECODED <= SCRATCH);

/// Enough tasks that threads of unequal speed finish together.
const TASKS_PER_THREAD: usize = 16;

/// The fewest multiplications that are worth a task.
const GRAIN: usize = 16 * 1024;

/// A matrix and its bias.
pub type Linear<'a> = (Matrix<'a>, Option<&'a [f32]>);

/// `out = activation(gate · x) * (main · x) + residual`.
pub struct Target<'a> {
    pub main: Linear<'a>,
    pub gate: Option<(Linear<'a>, Activation)>,
    pub residual: Option<&'a [f32]>,
    /// The width of an entry: the rows of the matrix, or of one expert.
    pub width: usize,
    pub out: Disjoint<'a, f32>,
}

/// Some panels of one target, against some entries that have the same expert.
struct Task {
    target: usize,
    expert: usize,
    panels: Range<usize>,
    /// A part of the sorted entries.
    batch: Range<usize>,
}

/// Lists that are kept from one product to the next.
#[derive(Default)]
pub struct Workspace {
    rounded: Vec<Rounded>,
    /// The entries, sorted by expert, and the input row of each.
    entries: Vec<u32>,
    rows: Vec<u32>,
    tasks: Vec<Task>,
}

impl Workspace {
    /// Computes `targets` from `x`, whose rows are as long as their weights'. `rounds` allows int8.
    pub fn multiply<S: Simd>(
        &mut self,
        s: S,
        pool: &mut Pool,
        x: Table,
        route: Option<Table>,
        targets: &[Option<Target>],
        rounds: bool,
    ) -> Result<()> {
        let runs = x.width / RUN;
        let length = x.values.len() / RUN;
        if rounds {
            let rounded = at_least(&mut self.rounded, length)?;
            pool.rows(rounded, runs, |r, out| vectorized!(s, int8::round(x.row(r), out)));
        }
        self.share_out::<S>(x, route, targets, pool.threads());
        let inputs = Inputs { exact: x, rounded: rounds.then_some(&self.rounded) };
        pool.run(self.tasks.len(), &|index, scratch| {
            let task = &self.tasks[index];
            if let Some(target) = &targets[task.target] {
                self.run(s, task, target, inputs, scratch);
            }
        });
        Ok(())
    }

    fn share_out<S: Simd>(
        &mut self,
        x: Table,
        route: Option<Table>,
        targets: &[Option<Target>],
        threads: usize,
    ) {
        let inputs = x.values.len() / x.width;
        let count = route.map_or(inputs, |route| route.values.len() / 2);
        let expert_of = |entry: u32| {
            let (entry, Some(route)) = (entry as usize, route) else { return 0 };
            route.row(entry / (route.width / 2))[entry % (route.width / 2)] as usize
        };
        self.entries.clear();
        self.entries.extend(0..count as u32);
        self.entries.sort_unstable_by_key(|&entry| (expert_of(entry), entry));
        self.rows.clear();
        self.rows.extend(self.entries.iter().map(|entry| entry / (count / inputs) as u32));

        // Work is counted in products of a panel with an entry.
        let cost = |target: &Target| 1 + usize::from(target.gate.is_some());
        let total: usize =
            targets.iter().flatten().map(|t| t.width.div_ceil(S::PANEL) * cost(t) * count).sum();
        let work = (total / (threads * TASKS_PER_THREAD)).max(GRAIN / (S::PANEL * x.width));
        self.tasks.clear();
        let mut start = 0;
        let experts = self.entries.chunk_by(|&a, &b| expert_of(a) == expert_of(b));
        for entries in experts.flat_map(|entries| entries.chunks(BATCH)) {
            let expert = expert_of(entries[0]);
            let batch = start..start + entries.len();
            start = batch.end;
            for (index, target) in targets.iter().flatten().enumerate() {
                let end = ((expert + 1) * target.width).div_ceil(S::PANEL);
                let step = (work / (cost(target) * entries.len())).max(1);
                for first in (expert * target.width / S::PANEL..end).step_by(step) {
                    let panels = first..end.min(first + step);
                    self.tasks.push(Task { target: index, expert, panels, batch: batch.clone() });
                }
            }
        }
    }

    fn run<S: Simd>(&self, s: S, task: &Task, target: &Target, inputs: Inputs, scratch: &mut [f32]) {
        let (sums, scratch) = scratch.split_at_mut(SUMS);
        let (gates, decoded) = scratch.split_at_mut(SUMS);
        let rows = &self.rows[task.batch.clone()];
        let top = task.expert * target.width;
        for index in task.panels.clone() {
            if let Some(((gate, _), _)) = target.gate {
                panel::multiply(s, gate, index, inputs, rows, gates, decoded);
            }
            panel::multiply(s, target.main.0, index, inputs, rows, sums, decoded);
            // The rows of the matrix that are in both the panel and the expert.
            let first = top.max(index * S::PANEL);
            let end = (top + target.width).min((index + 1) * S::PANEL);
            vectorized!(s, {
                for (r, &entry) in self.entries[task.batch.clone()].iter().enumerate() {
                    let from = r * S::PANEL + first % S::PANEL;
                    let to = entry as usize * target.width + first - top;
                    // SAFETY: one task has this entry and this panel, and these columns are the panel's.
                    let out = unsafe { target.out.part(to, end - first) };
                    for (out, i) in out.chunks_mut(S::LANES).zip((0..).step_by(S::LANES)) {
                        let mut y = biased(s, &sums[from + i..], target.main.1, first + i);
                        if let Some(((_, bias), activation)) = target.gate {
                            y = s.mul(
                                y,
                                activate(s, activation, biased(s, &gates[from + i..], bias, first + i)),
                            );
                        }
                        // Rows lie too far apart for the processor to foresee the next panel's columns.
                        s.prefetch(out.as_ptr().wrapping_add(S::PANEL).cast());
                        if let Some(residual) = target.residual {
                            s.prefetch(residual.as_ptr().wrapping_add(to + i + S::PANEL).cast());
                            y = s.add(y, load_some(s, &residual[to + i..]));
                        }
                        store_some(s, out, y);
                    }
                }
            });
        }
    }
}

#[inline(always)]
fn biased<S: Simd>(s: S, sums: &[f32], bias: Option<&[f32]>, row: usize) -> S::F {
    match bias {
        Some(bias) => s.add(load_some(s, sums), load_some(s, &bias[row..])),
        None => load_some(s, sums),
    }
}

/// Whether a product with weights of `format` rounds its inputs.
pub fn runs_in_int8(precision: Precision, format: Format) -> bool {
    precision == Precision::Fast && format.coding().is_some()
}
