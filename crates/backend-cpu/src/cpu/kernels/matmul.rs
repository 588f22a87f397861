//! Runs a group of matmuls on the thread pool, and applies their epilogues: bias, activation, gate and residual.
//!
//! An *entry* is one row of one result. A dense matmul has an entry for each token. An MoE matmul has an entry for
//! each expert that a token is routed to, and its entries are sorted by expert (a grouped GEMM). A *strip* is a few
//! consecutive panels of weights, which are all multiplied before their epilogue runs.
#![allow(unsafe_code, reason = "tasks write different columns of the same rows")]

use std::ops::Range;

use weftline_kernels::{Activation, Format, Precision, Result};

use super::gemm::{self, DEQUANTIZED_FLOATS, GemmInputs, TILE_OVERHANG};
use super::int8::{self, QuantizedRun};
use super::lora::{LoraWeights, LoraWorkspace};
use super::{RowMatrix, grow_to};
use crate::cpu::packing::RUN;
use crate::cpu::pool::{DisjointSlice, SCRATCH_FLOATS, ThreadPool};
use crate::cpu::simd::math::{activate, load_partial, store_partial};
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::weights::PackedMatrix;

/// The most entries that are multiplied by a panel before the next panel is read. Their inputs stay in the L2 cache.
const BATCH: usize = 128;
/// The most panels in a strip. With few entries, one panel is too little work to hide the cost of the calls around it.
const MAX_STRIP_PANELS: usize = 8;
/// The floats of scratch space that hold the sums of a strip of panels for a batch of entries.
const SUMS: usize = BATCH * 2 * MAX_LANES + TILE_OVERHANG;
const _: () = assert!(2 * SUMS + DEQUANTIZED_FLOATS <= SCRATCH_FLOATS);

/// A job has this many tasks for each thread, so that threads of unequal speed finish together.
const TASKS_PER_THREAD: usize = 16;

/// The fewest multiplications that are worth a task.
const MIN_TASK_WORK: usize = 16 * 1024;

/// A linear layer: a matrix, its bias, and its LoRA adapters if any token has one.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub matrix: PackedMatrix<'a>,
    pub bias: Option<&'a [f32]>,
    pub lora: Option<LoraWeights<'a>>,
}

/// The second matmul of a gated result, such as the gate projection of a SwiGLU.
#[derive(Clone, Copy)]
pub struct Gate<'a> {
    pub linear: Linear<'a>,
    pub activation: Activation,
}

/// The operands of one result: `out = activation(gate · x) * (main · x) + residual`. Without a gate, `main · x`
/// may have an activation of its own.
pub struct MatmulOperands<'a> {
    pub main: Linear<'a>,
    pub gate: Option<Gate<'a>>,
    pub activation: Option<Activation>,
    pub residual: Option<&'a [f32]>,
    /// The width of an entry, which is the number of rows of the matrix, or of one expert in an MoE matmul.
    pub width: usize,
    pub out: DisjointSlice<'a, f32>,
}

/// Some panels of one result's weights, multiplied by a batch of entries that have the same expert.
struct MatmulTask {
    result: usize,
    expert: usize,
    panels: Range<usize>,
    /// A range of the sorted entries.
    batch: Range<usize>,
}

/// The panels of a strip, and the input rows that they are multiplied by.
struct Strip<'a> {
    panels: Range<usize>,
    inputs: GemmInputs<'a>,
    rows: &'a [u32],
}

/// Lists that are kept from one matmul to the next.
#[derive(Default)]
pub struct MatmulWorkspace {
    quantized: Vec<QuantizedRun>,
    /// The entries, sorted by expert.
    entries: Vec<u32>,
    /// The input row of each of the sorted entries.
    rows: Vec<u32>,
    tasks: Vec<MatmulTask>,
    /// The low-rank vectors of the layers that have LoRA adapters, which the caller computes first.
    pub lora: LoraWorkspace,
}

impl MatmulWorkspace {
    /// Computes `results` from `x`, whose rows are as long as the rows of the weights. If `quantizes_input` is set,
    /// `x` is quantized to int8 once, for all the quantized weights.
    pub fn multiply<S: Simd>(
        &mut self,
        s: S,
        pool: &mut ThreadPool,
        x: RowMatrix,
        route: Option<RowMatrix>,
        results: &[Option<MatmulOperands>],
        quantizes_input: bool,
    ) -> Result<()> {
        let runs = x.width / RUN;
        let length = x.values.len() / RUN;
        if quantizes_input {
            let quantized = grow_to(&mut self.quantized, length)?;
            pool.rows(quantized, runs, |r, out| vectorized!(s, int8::quantize(x.row(r), out)));
        }
        self.plan_tasks::<S>(x, route, results, pool.threads());
        let quantized = if quantizes_input { Some(&self.quantized[..]) } else { None };
        let inputs = GemmInputs { floats: x, quantized };
        pool.run(self.tasks.len(), &|index, scratch| {
            let task = &self.tasks[index];
            if let Some(result) = &results[task.result] {
                self.run(s, task, result, inputs, scratch);
            }
        });
        Ok(())
    }

    /// Sorts the entries by expert, and divides the work into tasks.
    fn plan_tasks<S: Simd>(
        &mut self,
        x: RowMatrix,
        route: Option<RowMatrix>,
        results: &[Option<MatmulOperands>],
        threads: usize,
    ) {
        let inputs = x.values.len() / x.width;
        let count = route.map_or(inputs, |route| route.values.len() / 2);
        let expert_of = |entry: u32| {
            let Some(route) = route else { return 0 };
            let experts_per_token = route.width / 2;
            let entry = entry as usize;
            route.row(entry / experts_per_token)[entry % experts_per_token] as usize
        };
        self.entries.clear();
        self.entries.extend(0..count as u32);
        self.entries.sort_unstable_by_key(|&entry| (expert_of(entry), entry));
        self.rows.clear();
        self.rows.extend(self.entries.iter().map(|entry| entry / (count / inputs) as u32));

        // The unit of work is one panel multiplied by one entry.
        let cost = |result: &MatmulOperands| 1 + usize::from(result.gate.is_some());
        let total: usize = results
            .iter()
            .flatten()
            .map(|result| result.width.div_ceil(S::PANEL) * cost(result) * count)
            .sum();
        let task_work = (total / (threads * TASKS_PER_THREAD)).max(MIN_TASK_WORK / (S::PANEL * x.width));
        self.tasks.clear();
        let mut start = 0;
        let experts = self.entries.chunk_by(|&a, &b| expert_of(a) == expert_of(b));
        for entries in experts.flat_map(|entries| entries.chunks(BATCH)) {
            let expert = expert_of(entries[0]);
            let batch = start..start + entries.len();
            start = batch.end;
            for (index, result) in results.iter().flatten().enumerate() {
                let end = ((expert + 1) * result.width).div_ceil(S::PANEL);
                let step = (task_work / (cost(result) * entries.len())).max(1);
                for first in (expert * result.width / S::PANEL..end).step_by(step) {
                    let panels = first..end.min(first + step);
                    self.tasks.push(MatmulTask { result: index, expert, panels, batch: batch.clone() });
                }
            }
        }
    }

    fn run<S: Simd>(
        &self,
        s: S,
        task: &MatmulTask,
        result: &MatmulOperands,
        inputs: GemmInputs,
        scratch: &mut [f32],
    ) {
        let (sums, scratch) = scratch.split_at_mut(SUMS);
        let (gates, scratch) = scratch.split_at_mut(SUMS);
        let rows = &self.rows[task.batch.clone()];
        let strip_panels = (BATCH / rows.len()).min(MAX_STRIP_PANELS);
        for first in task.panels.clone().step_by(strip_panels) {
            let strip = Strip { panels: first..task.panels.end.min(first + strip_panels), inputs, rows };
            let length = strip.panels.len() * rows.len() * S::PANEL;
            self.apply_linear(s, &result.main, &strip, sums, scratch);
            if let Some(gate) = &result.gate {
                self.apply_linear(s, &gate.linear, &strip, gates, scratch);
                activate_in_place(s, gate.activation, &mut gates[..length]);
                vectorized!(s, sums.iter_mut().zip(&gates[..length]).for_each(|(sum, gate)| *sum *= gate));
            }
            if let Some(activation) = result.activation {
                activate_in_place(s, activation, &mut sums[..length]);
            }
            self.write_strip(s, task, result, strip.panels, sums);
        }
    }

    /// Writes the outputs of a linear layer for `strip` into `sums`, laid out as `[panel][row][column]`.
    fn apply_linear<S: Simd>(
        &self,
        s: S,
        linear: &Linear,
        strip: &Strip,
        sums: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Strip { ref panels, inputs, rows } = *strip;
        if let Some(lora) = &linear.lora {
            for panel in panels.clone() {
                lora.prefetch(s, panel, self.lora.adapters[rows[0] as usize]);
            }
        }
        gemm::multiply(s, linear.matrix, panels.clone(), inputs, rows, sums, scratch);
        if linear.lora.is_none() && linear.bias.is_none() {
            return;
        }
        vectorized!(s, {
            for (panel, sums) in panels.clone().zip(sums.chunks_mut(rows.len() * S::PANEL)) {
                if let Some(lora) = &linear.lora {
                    for (&row, sums) in rows.iter().zip(sums.chunks_mut(S::PANEL)) {
                        self.lora.expand(s, lora, panel, row as usize, sums);
                    }
                }
                if let Some(bias) = linear.bias {
                    add_bias(s, &bias[panel * S::PANEL..], sums);
                }
            }
        });
    }

    /// Adds the residual to the `sums` of some `panels`, and writes them to the rows of the task's entries.
    fn write_strip<S: Simd>(
        &self,
        s: S,
        task: &MatmulTask,
        result: &MatmulOperands,
        panels: Range<usize>,
        sums: &[f32],
    ) {
        let entries = &self.entries[task.batch.clone()];
        let expert_start = task.expert * result.width;
        let strip_width = panels.len() * S::PANEL;
        vectorized!(s, {
            for (panel, sums) in panels.zip(sums.chunks(entries.len() * S::PANEL)) {
                // Only the rows of the matrix that are in both the panel and the expert have outputs.
                let first = expert_start.max(panel * S::PANEL);
                let end = (expert_start + result.width).min((panel + 1) * S::PANEL);
                for (&entry, sums) in entries.iter().zip(sums.chunks_exact(S::PANEL)) {
                    let to = entry as usize * result.width + first - expert_start;
                    // SAFETY: one task has this entry and this panel, and these columns are the panel's.
                    let out = unsafe { result.out.part(to, end - first) };
                    for (out, i) in out.chunks_mut(S::LANES).zip((0..).step_by(S::LANES)) {
                        let mut y = load_partial(s, &sums[first % S::PANEL + i..]);
                        // The output rows are too far apart for the hardware prefetcher to predict the next strip's
                        // columns.
                        s.prefetch(out.as_ptr().wrapping_add(strip_width).cast());
                        if let Some(residual) = result.residual {
                            s.prefetch(residual.as_ptr().wrapping_add(to + i + strip_width).cast());
                            y = s.add(y, load_partial(s, &residual[to + i..]));
                        }
                        store_partial(s, out, y);
                    }
                }
            }
        });
    }
}

/// Adds the start of `bias` to each row of the `sums` of one panel.
#[inline(always)]
fn add_bias<S: Simd>(s: S, bias: &[f32], sums: &mut [f32]) {
    for (half, bias) in bias.chunks(S::LANES).take(2).enumerate() {
        let bias = load_partial(s, bias);
        for row in sums.chunks_exact_mut(S::PANEL) {
            let sums = &mut row[half * S::LANES..];
            s.store(sums, s.add(s.load(sums), bias));
        }
    }
}

fn activate_in_place<S: Simd>(s: S, activation: Activation, sums: &mut [f32]) {
    vectorized!(s, {
        for sums in sums.chunks_exact_mut(S::LANES) {
            s.store(sums, activate(s, activation, s.load(sums)));
        }
    });
}

/// Whether a matmul with weights of `format` quantizes its activations to int8.
pub fn runs_in_int8(precision: Precision, format: Format) -> bool {
    precision == Precision::Fast && format.coding().is_some()
}
