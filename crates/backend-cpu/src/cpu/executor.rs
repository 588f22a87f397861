//! Runs the kernels of a schedule in order.

use std::sync::Arc;

use weftline_kernels::fusion::EpilogueOp;
use weftline_kernels::{
    Capacity, Error, MatrixRows, Outputs, PlanId, Precision, Program, Result, Value, WeightId,
};

use super::arena::Arena;
use super::kernels::matmul::runs_in_int8;
use super::ops::{OpContext, Workspaces};
use super::pool::{PoolHandle, SCRATCH_FLOATS, SharedPools};
use super::schedule::{Kernel, MAX_RESULTS, Schedule};
use super::simd::Simd;
use super::unpacking::PackedRows;
use super::weights::Weights;
use crate::host::{Buffer, Executor, Memory, Pass};

/// What is fixed when a program is compiled.
#[derive(Clone, Copy)]
pub struct ExecutorSettings {
    pub capacity: Capacity,
    pub precision: Precision,
    pub threads: usize,
    pub guard_bytes: bool,
}

pub struct CpuExecutor<S> {
    s: S,
    program: Arc<Program>,
    settings: ExecutorSettings,
    weights: Weights,
    /// Four schedules for each plan, one for each choice of hidden states and logits: see `schedule_index`.
    schedules: Vec<Schedule>,
    /// The index of the schedule that ran last.
    latest: usize,
    arena: Arena,
    workspaces: Workspaces,
    threads: PoolHandle,
}

fn schedule_index(plan: PlanId, outputs: Outputs) -> usize {
    4 * plan.index() + 2 * usize::from(outputs.logits) + usize::from(outputs.hidden)
}

impl<S: Simd> CpuExecutor<S> {
    pub fn new(s: S, program: Arc<Program>, settings: ExecutorSettings, pools: &SharedPools) -> Result<Self> {
        let mut schedules = Vec::new();
        let mut sizes = Vec::new();
        for (_, plan) in program.plans() {
            for (logits, hidden) in [(false, false), (false, true), (true, false), (true, true)] {
                let outputs = Outputs { hidden, logits, tokens: false };
                schedules.push(Schedule::new(&program, plan, outputs, settings.capacity, &mut sizes));
            }
        }
        Ok(Self {
            s,
            settings,
            weights: Weights::new::<S>(&program)?,
            schedules,
            latest: 0,
            arena: Arena::new(&sizes)?,
            workspaces: Workspaces::default(),
            threads: pools.join(settings.threads)?,
            program,
        })
    }
}

impl<S: Simd> Executor for CpuExecutor<S> {
    fn upload(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) {
        self.threads
            .work(|pool| self.weights.upload::<S>(pool, weight, &self.program[weight], first_row, bytes));
    }

    fn matrix(&self, weight: WeightId) -> Option<Box<dyn MatrixRows + '_>> {
        let matrix = self.weights.matrix(weight);
        // A browser splits no model, so its build leaves the unpacking out.
        if cfg!(target_arch = "wasm32") || matrix.is_empty() {
            return None;
        }
        Some(Box::new(PackedRows { s: self.s, matrix }))
    }

    fn copy(&mut self, source: &[u8], target: &mut [u8]) {
        // A state slot has many megabytes, and is copied for each round of speculative decoding.
        const TASK_BYTES: usize = 256 << 10;
        self.threads.work(|pool| {
            pool.chunks(target, TASK_BYTES, |index, target, _| {
                target.copy_from_slice(&source[index * TASK_BYTES..][..target.len()]);
            });
        });
    }

    fn run(&mut self, pass: &Pass, memory: &mut Memory) -> Result<()> {
        self.latest = schedule_index(pass.plan, pass.outputs);
        let program = &*self.program;
        let Schedule { kernels, buffers } = &self.schedules[self.latest];
        let plan = &program[pass.plan];
        let length = |value: Value| pass.count(plan.rows(value)) * plan.width(value) as usize;
        self.workspaces.begin_pass();
        self.threads.work(|pool| {
            for kernel in kernels {
                let mut taken: [Buffer; MAX_RESULTS] = Default::default();
                let mut outs: [&mut [f32]; MAX_RESULTS] = Default::default();
                for ((value, taken), out) in kernel.outputs().zip(&mut taken).zip(&mut outs) {
                    if self.settings.guard_bytes {
                        self.arena.poison(buffers[value.index()], length(value));
                    }
                    *taken = self.arena.take(buffers[value.index()]);
                    *out = &mut taken.view_mut()[..length(value)];
                }
                let context = OpContext {
                    s: self.s,
                    program,
                    plan,
                    pass,
                    weights: &self.weights,
                    arena: &self.arena,
                    buffers,
                };
                let workspaces = &mut self.workspaces;
                let outcome = match kernel {
                    Kernel::Matmuls(group) => context.matmuls(group, pool, workspaces, outs),
                    Kernel::Op(value) => context.op(*value, pool, workspaces, memory, outs[0]),
                };
                for (value, buffer) in kernel.outputs().zip(taken) {
                    self.arena.put_back(buffers[value.index()], buffer);
                }
                outcome?;
                let intact = |value: Value| self.arena.is_intact(buffers[value.index()], length(value));
                if self.settings.guard_bytes && !kernel.outputs().all(intact) {
                    return Err(Error::Device(format!(
                        "`{}` wrote out of range",
                        describe(program, pass.precision, pass.plan, kernel)
                    )));
                }
            }
            Ok(())
        })
    }

    fn result(&self, value: Value) -> &[f32] {
        self.arena.get(self.schedules[self.latest].buffers[value.index()])
    }

    fn explain(&mut self, plan: PlanId, outputs: Outputs, precision: Precision) -> Vec<String> {
        let kernels = &self.schedules[schedule_index(plan, outputs)].kernels;
        kernels.iter().map(|kernel| describe(&self.program, precision, plan, kernel)).collect()
    }

    fn bytes(&self) -> u64 {
        self.weights.bytes() + self.arena.bytes() + (4 * SCRATCH_FLOATS * self.settings.threads) as u64
    }
}

/// One line for `Runner::explain`, such as `matmul o (Q8_0 × int8) add`.
fn describe(program: &Program, precision: Precision, plan: PlanId, kernel: &Kernel) -> String {
    let group = match kernel {
        Kernel::Matmuls(group) => group,
        Kernel::Op(value) => return program[plan].op(*value).name().into(),
    };
    let describe_weight = |id: WeightId| {
        let weight = &program[id];
        let activations = if runs_in_int8(precision, weight.format) { "int8" } else { "f32" };
        format!("{} ({} × {activations})", weight.name, weight.format)
    };
    let mut results = Vec::new();
    for result in &group.results {
        let mut text = describe_weight(result.matmul.weight);
        if result.matmul.lora.is_some() {
            text += " lora";
        }
        for op in &result.epilogue {
            text = match op {
                EpilogueOp::Gate { gate, .. } => format!("{} gate {text}", describe_weight(gate.weight)),
                EpilogueOp::Activate { .. } => format!("{text} activate"),
                EpilogueOp::Add { .. } => format!("{text} add"),
            };
        }
        results.push(text);
    }
    let name = if group.route.is_some() { "expert_matmul" } else { "matmul" };
    format!("{name} {}", results.join(", "))
}
