//! The oracle: each op as its formula, one at a time, with sums in f64.

mod attention;
mod cache;
mod recurrent;
mod rowwise;

use std::sync::Arc;

use weftline_kernels::{
    Backend, BasisOp, Capacity, Device, Op, Outputs, PlanId, Precision, Program, Result, Runner, Value,
    WeightId,
};

use crate::host::{Buffer, Executor, HostRunner, Memory, Pass, basis, system};

/// A slow backend that is plainly right, for other backends to be held against.
#[derive(Clone, Debug)]
pub struct Reference {
    device: Device,
    rounds: bool,
}

impl Reference {
    /// A reference that never rounds activations, whatever the precision.
    pub fn new() -> Self {
        let mut device = Device::new("reference (scalar, one thread)");
        device.memory = system::available_memory();
        Self { device, rounds: false }
    }

    /// A reference that, under [`Precision::Fast`], rounds the input of every product with quantized
    /// weights to int8. Kernels that do the same can be held to it tightly.
    pub fn rounding_inputs() -> Self {
        Self { rounds: true, ..Self::new() }
    }
}

impl Default for Reference {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for Reference {
    fn device(&self) -> &Device {
        &self.device
    }

    fn compile(
        &self,
        program: Arc<Program>,
        capacity: Capacity,
        precision: Precision,
    ) -> Result<Box<dyn Runner>> {
        HostRunner::compile(program, capacity, precision, |program| {
            let weights = program.weights().map(|(_, w)| Buffer::new(w.bytes(), &format!("`{}`", w.name)));
            let weights = weights.collect::<Result<_>>()?;
            Ok(Interpreter { program, weights, rounds: self.rounds, values: Vec::new() })
        })
    }
}

struct Interpreter {
    program: Arc<Program>,
    /// As they were uploaded.
    weights: Vec<Buffer>,
    rounds: bool,
    /// For each op of the last pass, its rows one after another.
    values: Vec<Vec<f32>>,
}

/// One pass in progress: what an op can read.
struct Scope<'a> {
    interpreter: &'a Interpreter,
    pass: &'a Pass<'a>,
}

impl Scope<'_> {
    fn width(&self, value: Value) -> usize {
        self.interpreter.program[self.pass.plan].width(value) as usize
    }

    fn row(&self, value: Value, row: usize) -> &[f32] {
        let width = self.width(value);
        &self.interpreter.values[value.index()][row * width..][..width]
    }

    fn weight_row(&self, id: WeightId, row: usize) -> Vec<f32> {
        let weight = &self.interpreter.program[id];
        let stored = &self.interpreter.weights[id.index()].view()[row * weight.row_bytes()..];
        weight.format.decode(&stored[..weight.row_bytes()]).expect("a row is whole blocks")
    }

    /// All of an F32 weight.
    fn floats(&self, id: WeightId) -> &[f32] {
        self.interpreter.weights[id.index()].view()
    }

    fn compute(&self, value: Value, op: &Op, memory: &mut Memory) -> Vec<f32> {
        let count = self.pass.count(self.interpreter.program[self.pass.plan].rows(value));
        let width = self.width(value);
        let by_row = |row: &dyn Fn(usize) -> Vec<f32>| (0..count).flat_map(row).collect();
        let filled = |fill: &mut dyn FnMut(&mut [f32])| {
            let mut out = vec![0.0; count * width];
            fill(&mut out);
            out
        };
        match *op {
            Op::Embed { table } => by_row(&|r| self.weight_row(table, self.pass.tokens[r] as usize)),
            Op::Norm { x, weight, size, eps } => {
                by_row(&|r| rowwise::norm(self.row(x, r), weight.map(|w| self.floats(w)), size as usize, eps))
            }
            Op::MatMul { x, weight, bias } => self.matmul(x, weight, bias, count),
            Op::Add { a, b } => {
                by_row(&|r| self.row(a, r).iter().zip(self.row(b, r)).map(|(a, b)| a + b).collect())
            }
            Op::Scale { x, factor, weight } => {
                let weight = weight.map_or(&[1.0][..], |w| self.floats(w)).iter().cycle();
                by_row(&|r| self.row(x, r).iter().zip(weight.clone()).map(|(x, w)| x * factor * w).collect())
            }
            Op::SoftCap { x, cap } => {
                by_row(&|r| self.row(x, r).iter().map(|x| cap * (x / cap).tanh()).collect())
            }
            Op::Gate { gate, x, activation } => by_row(&|r| {
                let pairs = self.row(gate, r).iter().cycle().zip(self.row(x, r));
                pairs.map(|(&gate, x)| rowwise::activate(activation, gate.into()) as f32 * x).collect()
            }),
            Op::Slice { x, start, .. } => by_row(&|r| self.row(x, r)[start as usize..][..width].to_vec()),
            Op::Rope(ref rope) => by_row(&|r| {
                let x = self.row(rope.x, r);
                let frequencies = self.floats(rope.frequencies);
                rowwise::rope(rope, x, frequencies, rope.position(self.pass.positions[r]))
            }),
            Op::Hadamard { x, size } => by_row(&|r| rowwise::hadamard(self.row(x, r), size as usize)),
            Op::CacheWrite { keys, values, cache } => {
                filled(&mut |_| self.cache_write(keys, values, cache, memory))
            }
            Op::CacheAge { from, to, lag } => filled(&mut |_| self.cache_age(from, to, lag as usize, memory)),
            Op::Attention(ref attention) => filled(&mut |out| self.attention(attention, memory, out)),
            Op::Basis(BasisOp::Index { state, .. }) => {
                filled(&mut |out| basis::index(self.pass, &mut memory.state(state), out))
            }
            Op::Basis(BasisOp::Write { keys, values, index, basis }) => {
                filled(&mut |_| self.basis_write(keys, values, index, basis, memory))
            }
            Op::Basis(BasisOp::Attention(ref attention)) => {
                filled(&mut |out| self.basis_attention(attention, memory, out))
            }
            Op::Conv { x, weight, state, activation } => {
                self.conv(x, weight, activation, &mut memory.state(state))
            }
            Op::DeltaNet(ref net) => self.delta_net(net, &mut memory.state(net.state)),
            Op::Route { logits, count } => by_row(&|r| rowwise::route(self.row(logits, r), count as usize)),
            Op::ExpertMatMul { x, weight, route } => {
                by_row(&|r| self.expert_matmul(x, weight, route, width, r))
            }
            Op::ExpertSum { x, route, scales } => by_row(&|r| {
                rowwise::expert_sum(self.row(x, r), self.row(route, r), scales.map(|s| self.floats(s)))
            }),
            Op::Select { x } => by_row(&|r| self.row(x, self.pass.selected[r]).to_vec()),
            Op::Store { x, buffer, column } => {
                let stride = self.interpreter.program[buffer].width as usize;
                let rows = memory.buffers[buffer.index()].view_mut().chunks_mut(stride).take(count);
                for (r, row) in rows.enumerate() {
                    row[column as usize..][..self.width(x)].copy_from_slice(self.row(x, r));
                }
                Vec::new()
            }
            Op::Load { buffer } => {
                filled(&mut |out| self.pass.load(&self.interpreter.program, memory, buffer, out))
            }
            Op::Sample { .. } => Vec::new(),
        }
    }

    /// `x` as a product with `weight` sees it.
    fn input(&self, x: &[f32], weight: WeightId) -> Vec<f32> {
        let is_quantized = self.interpreter.program[weight].format.coding().is_some();
        let rounds = self.interpreter.rounds && self.pass.precision == Precision::Fast && is_quantized;
        if rounds { rowwise::round_to_int8(x) } else { x.to_vec() }
    }

    fn matmul(&self, x: Value, weight: WeightId, bias: Option<WeightId>, count: usize) -> Vec<f32> {
        let inputs: Vec<_> = (0..count).map(|r| self.input(self.row(x, r), weight)).collect();
        let width = self.interpreter.program[weight].rows as usize;
        let mut out = vec![0.0; count * width];
        for column in 0..width {
            let weights = self.weight_row(weight, column);
            let bias = bias.map_or(0.0, |b| self.floats(b)[column]);
            for (r, input) in inputs.iter().enumerate() {
                out[r * width + column] = (rowwise::dot(input, &weights) + f64::from(bias)) as f32;
            }
        }
        out
    }

    fn expert_matmul(&self, x: Value, weight: WeightId, route: Value, width: usize, r: usize) -> Vec<f32> {
        let experts = &self.row(route, r)[..self.width(route) / 2];
        let share = width / experts.len();
        let inputs = self.row(x, r).chunks(self.interpreter.program[weight].columns as usize).cycle();
        let product = |(&expert, input)| {
            let first = expert as usize * share;
            let input = self.input(input, weight);
            (first..first + share).map(move |row| rowwise::dot(&input, &self.weight_row(weight, row)) as f32)
        };
        experts.iter().zip(inputs).flat_map(product).collect()
    }
}

impl Executor for Interpreter {
    fn upload(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) {
        let start = first_row * self.program[weight].row_bytes();
        self.weights[weight.index()].view_mut()[start..][..bytes.len()].copy_from_slice(bytes);
    }

    fn run(&mut self, pass: &Pass, memory: &mut Memory) -> Result<()> {
        let program = self.program.clone();
        let plan = &program[pass.plan];
        let readers = plan.readers(pass.outputs);
        self.values = vec![Vec::new(); plan.ops().len()];
        for value in plan.needed(pass.outputs) {
            self.values[value.index()] =
                Scope { interpreter: self, pass }.compute(value, plan.op(value), memory);
            for input in plan.op(value).inputs() {
                let spent = readers[input.index()].last() == Some(&value);
                if spent && plan.results(pass.outputs).all(|result| result != input) {
                    self.values[input.index()] = Vec::new();
                }
            }
        }
        Ok(())
    }

    fn result(&self, value: Value) -> &[f32] {
        &self.values[value.index()]
    }

    fn explain(&mut self, plan: PlanId, outputs: Outputs, _: Precision) -> Vec<String> {
        let plan = &self.program[plan];
        plan.needed(outputs).into_iter().map(|value| plan.op(value).name().into()).collect()
    }

    fn bytes(&self) -> u64 {
        self.weights.iter().map(Buffer::bytes).sum()
    }
}
