//! Runs a schedule's kernels in order.

use std::sync::Arc;

use weftline_kernels::{Capacity, Error, Outputs, PlanId, Precision, Program, Result, Value, WeightId};

use super::arena::Arena;
use super::fusion::{Kernel, MAX_TARGETS, Target};
use super::kernels::products::runs_in_int8;
use super::ops::{Scope, Workspaces};
use super::pool::{Member, SCRATCH, Team};
use super::schedule::Schedule;
use super::simd::Simd;
use super::weights::Weights;
use crate::host::{Buffer, Executor, Memory, Pass};

/// What is fixed when a program is compiled.
#[derive(Clone, Copy)]
pub struct Settings {
    pub capacity: Capacity,
    pub precision: Precision,
    pub threads: usize,
    pub guard_bytes: bool,
}

pub struct CpuExecutor<S> {
    s: S,
    program: Arc<Program>,
    settings: Settings,
    weights: Weights,
    /// Four for each plan: see `schedule_index`.
    schedules: Vec<Schedule>,
    /// The schedule that ran last.
    latest: usize,
    arena: Arena,
    workspaces: Workspaces,
    threads: Member,
}

fn schedule_index(plan: PlanId, outputs: Outputs) -> usize {
    4 * plan.index() + 2 * usize::from(outputs.logits) + usize::from(outputs.hidden)
}

impl<S: Simd> CpuExecutor<S> {
    pub fn new(s: S, program: Arc<Program>, settings: Settings, team: &Team) -> Result<Self> {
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
            threads: team.join(settings.threads)?,
            program,
        })
    }
}

impl<S: Simd> Executor for CpuExecutor<S> {
    fn upload(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) {
        self.threads
            .work(|pool| self.weights.upload::<S>(pool, weight, &self.program[weight], first_row, bytes));
    }

    fn run(&mut self, pass: &Pass, memory: &mut Memory) -> Result<()> {
        self.latest = schedule_index(pass.plan, pass.outputs);
        let program = &*self.program;
        let Schedule { kernels, slots } = &self.schedules[self.latest];
        let plan = &program[pass.plan];
        let length = |value: Value| pass.count(plan.rows(value)) * plan.width(value) as usize;
        self.workspaces.begin_pass();
        self.threads.work(|pool| {
            for kernel in kernels {
                let mut taken: [Buffer; MAX_TARGETS] = Default::default();
                let mut outs: [&mut [f32]; MAX_TARGETS] = Default::default();
                for ((value, taken), out) in kernel.outputs().zip(&mut taken).zip(&mut outs) {
                    if self.settings.guard_bytes {
                        self.arena.poison(slots[value.index()], length(value));
                    }
                    *taken = self.arena.take(slots[value.index()]);
                    *out = &mut taken.view_mut()[..length(value)];
                }
                let scope = Scope {
                    s: self.s,
                    program,
                    plan,
                    pass,
                    weights: &self.weights,
                    arena: &self.arena,
                    slots,
                };
                let workspaces = &mut self.workspaces;
                let outcome = match kernel {
                    Kernel::Products(products) => scope.products(products, pool, workspaces, outs),
                    Kernel::Op(value) => scope.op(*value, pool, workspaces, memory, outs[0]),
                };
                kernel
                    .outputs()
                    .zip(taken)
                    .for_each(|(value, buffer)| self.arena.put_back(slots[value.index()], buffer));
                outcome?;
                let intact = |value: Value| self.arena.is_intact(slots[value.index()], length(value));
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
        self.arena.get(self.schedules[self.latest].slots[value.index()])
    }

    fn explain(&mut self, plan: PlanId, outputs: Outputs, precision: Precision) -> Vec<String> {
        let kernels = &self.schedules[schedule_index(plan, outputs)].kernels;
        kernels.iter().map(|kernel| describe(&self.program, precision, plan, kernel)).collect()
    }

    fn bytes(&self) -> u64 {
        self.weights.bytes() + self.arena.bytes() + (4 * SCRATCH * self.settings.threads) as u64
    }
}

fn describe(program: &Program, precision: Precision, plan: PlanId, kernel: &Kernel) -> String {
    let products = match kernel {
        Kernel::Products(products) => products,
        Kernel::Op(value) => return program[plan].op(*value).name().into(),
    };
    let weight = |id: WeightId| {
        let weight = &program[id];
        let int8 = runs_in_int8(precision, weight.format);
        format!("{} ({} × {})", weight.name, weight.format, if int8 { "int8" } else { "f32" })
    };
    let target = |target: &Target| {
        let weights: Vec<_> = target.weights().map(weight).collect();
        weights.join(" gate ") + if target.residual.is_some() { " add" } else { "" }
    };
    let targets: Vec<_> = products.targets.iter().map(target).collect();
    format!("{} {}", if products.route.is_some() { "expert_matmul" } else { "matmul" }, targets.join(", "))
}
