//! Turns a plan's ops into kernels, fusing those around products.

use weftline_kernels::{Activation, Op, Outputs, Plan, Program, Value, WeightId};

/// The most results that one [`Products`] makes.
pub const MAX_TARGETS: usize = 4;

#[derive(Debug)]
pub enum Kernel {
    Products(Products),
    /// Any other op, alone.
    Op(Value),
}

/// Products of one input. It is rounded once, and the threads share them all as one job.
#[derive(Debug)]
pub struct Products {
    pub x: Value,
    /// For products with experts.
    pub route: Option<Value>,
    pub targets: Vec<Target>,
}

/// `out = activation(gate · x) * (main · x) + residual`.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub out: Value,
    pub main: Linear,
    pub gate: Option<(Linear, Activation)>,
    pub residual: Option<Value>,
}

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
}

impl Target {
    pub fn weights(&self) -> impl Iterator<Item = WeightId> + use<> {
        self.gate.map(|(gate, _)| gate.weight).into_iter().chain([self.main.weight])
    }
}

impl Kernel {
    pub fn outputs(&self) -> impl Iterator<Item = Value> {
        let (targets, alone) = match self {
            Self::Products(products) => (&products.targets[..], None),
            Self::Op(value) => (&[][..], Some(*value)),
        };
        targets.iter().map(|target| target.out).chain(alone)
    }

    pub fn inputs(&self, plan: &Plan) -> Vec<Value> {
        match self {
            Self::Products(Products { x, route, targets }) => {
                targets.iter().filter_map(|target| target.residual).chain(*route).chain([*x]).collect()
            }
            Self::Op(value) => plan.op(*value).inputs(),
        }
    }
}

/// The kernels that compute `outputs`, in order.
pub fn fuse(program: &Program, plan: &Plan, outputs: Outputs) -> Vec<Kernel> {
    let readers = plan.readers(outputs);
    let done = vec![false; plan.ops().len()];
    let mut fuser = Fuser { program, plan, outputs, readers, done };
    plan.needed(outputs).into_iter().filter_map(|value| fuser.kernel(value)).collect()
}

struct Fuser<'a> {
    program: &'a Program,
    plan: &'a Plan,
    outputs: Outputs,
    readers: Vec<Vec<Value>>,
    /// The ops that are part of a kernel already.
    done: Vec<bool>,
}

/// What products must share to be one kernel: input, route and row length.
type Source = (Value, Option<Value>, u32);

impl Fuser<'_> {
    /// The kernel that begins at `first`, unless an earlier one took that op.
    fn kernel(&mut self, first: Value) -> Option<Kernel> {
        let Some((source @ (x, route, _), _)) = self.product(first) else {
            return (!self.done[first.index()]).then_some(Kernel::Op(first));
        };
        let mut targets = Vec::new();
        for reader in self.readers[x.index()].clone() {
            if targets.len() < MAX_TARGETS
                && let Some(main) = self.linear(reader, source)
            {
                let plain = Target { out: reader, main, gate: None, residual: None };
                let target = self.gated(reader, source).unwrap_or(plain);
                let target = self.with_residual(target, first).unwrap_or(target);
                self.done[reader.index()] = true;
                targets.push(target);
            }
        }
        Some(Kernel::Products(Products { x, route, targets }))
    }

    /// `value` as a product that no kernel has yet.
    fn product(&self, value: Value) -> Option<(Source, Linear)> {
        let (x, route, weight, bias) = match *self.plan.op(value) {
            _ if self.done[value.index()] => return None,
            Op::MatMul { x, weight, bias } => (x, None, weight, bias),
            Op::ExpertMatMul { x, weight, route } => (x, Some(route), weight, None),
            _ => return None,
        };
        Some(((x, route, self.program[weight].columns), Linear { weight, bias }))
    }

    fn linear(&self, value: Value, source: Source) -> Option<Linear> {
        self.product(value).filter(|(found, _)| *found == source).map(|(_, linear)| linear)
    }

    /// The op that reads `value`, if nothing else needs it.
    fn only_reader(&self, value: Value) -> Option<Value> {
        let [reader] = self.readers[value.index()][..] else { return None };
        self.plan.results(self.outputs).all(|result| result != value).then_some(reader)
    }

    /// The gate that `value` and another product of `source` go into.
    fn gated(&mut self, value: Value, source: Source) -> Option<Target> {
        let out = self.only_reader(value)?;
        let Op::Gate { gate, x, activation } = *self.plan.op(out) else { return None };
        let main = self.linear(x, source)?;
        let gating = self.linear(gate, source)?;
        self.only_reader(gate)
            .and(self.only_reader(x))
            .filter(|_| self.plan.width(gate) == self.plan.width(x))?;
        [gate, x, out].iter().for_each(|value| self.done[value.index()] = true);
        Some(Target { out, main, gate: Some((gating, activation)), residual: None })
    }

    /// `target` with the sum that it goes into, if the other term is ready before `first`.
    fn with_residual(&mut self, target: Target, first: Value) -> Option<Target> {
        let out = self.only_reader(target.out)?;
        let Op::Add { a, b } = *self.plan.op(out) else { return None };
        let residual = Some(if a == target.out { b } else { a }).filter(|&other| other < first)?;
        self.done[out.index()] = true;
        Some(Target { out, residual: Some(residual), ..target })
    }
}
