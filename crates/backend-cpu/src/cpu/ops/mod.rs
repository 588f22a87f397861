//! Hands each op's values and weights to its kernel.

mod caches;

use std::collections::HashMap;

use weftline_kernels::{BasisOp, Op, Plan, Program, Result, Rope, Value, WeightId};

use super::arena::Arena;
use super::fusion::{Linear, MAX_TARGETS, Products};
use super::kernels::{Table, at_least, attention, cache, panel, products, recurrent, rowwise};
use super::pool::{Disjoint, Pool};
use super::simd::Simd;
use super::weights::Weights;
use crate::host::{Memory, Pass, basis};

/// What kernels keep between calls, so that steady decoding does not allocate.
#[derive(Default)]
pub struct Workspaces {
    products: products::Workspace,
    attention: attention::Workspace,
    /// For each vector of frequencies and last position, the cosines and sines of this pass's rows; empty until
    /// they are needed.
    turns: HashMap<(WeightId, Option<u32>), Vec<f32>>,
    /// For each vector of frequencies, those of a basis cache's positions.
    key_turns: HashMap<WeightId, cache::basis::Turns>,
    /// Rows of keys and then values, on their way into a cache.
    entries: Vec<f32>,
}

impl Workspaces {
    pub fn begin_pass(&mut self) {
        self.turns.values_mut().for_each(Vec::clear);
    }
}

/// What a kernel can read.
pub struct Scope<'a, S> {
    pub s: S,
    pub program: &'a Program,
    pub plan: &'a Plan,
    pub pass: &'a Pass<'a>,
    pub weights: &'a Weights,
    pub arena: &'a Arena,
    pub slots: &'a [usize],
}

impl<S: Simd> Scope<'_, S> {
    fn table(&self, value: Value) -> Table<'_> {
        let rows = self.pass.count(self.plan.rows(value));
        let width = self.plan.width(value) as usize;
        Table { values: &self.arena.get(self.slots[value.index()])[..rows * width], width }
    }

    fn row(&self, value: Value, row: usize) -> &[f32] {
        self.table(value).row(row)
    }

    fn vector(&self, id: Option<WeightId>) -> Option<&[f32]> {
        id.map(|id| self.weights.vector(id))
    }

    pub fn products(
        &self,
        products: &Products,
        pool: &mut Pool,
        workspaces: &mut Workspaces,
        outs: [&mut [f32]; MAX_TARGETS],
    ) -> Result<()> {
        let route = products.route.map(|route| self.table(route));
        let linear = |linear: Linear| (self.weights.matrix(linear.weight), self.vector(linear.bias));
        let mut listed = products.targets.iter();
        let targets = outs.map(|out| {
            listed.next().map(|target| products::Target {
                main: linear(target.main),
                gate: target.gate.map(|(gate, activation)| (linear(gate), activation)),
                residual: target.residual.map(|residual| self.table(residual).values),
                width: self.plan.width(target.out) as usize / route.map_or(1, |route| route.width / 2),
                out: Disjoint::new(out),
            })
        });
        let mut weights = products.targets.iter().flat_map(|target| target.weights());
        let rounds = weights.any(|id| products::runs_in_int8(self.pass.precision, self.program[id].format));
        let width = self.program[products.targets[0].main.weight].columns as usize;
        workspaces.products.multiply(
            self.s,
            pool,
            Table { width, ..self.table(products.x) },
            route,
            &targets,
            rounds,
        )
    }

    pub fn op(
        &self,
        value: Value,
        pool: &mut Pool,
        workspaces: &mut Workspaces,
        memory: &mut Memory,
        out: &mut [f32],
    ) -> Result<()> {
        let s = self.s;
        let pass = self.pass;
        let width = self.plan.width(value) as usize;
        let mut by_row = |row: &(dyn Fn(usize, &mut [f32]) + Sync)| pool.rows(out, width, row);
        match *self.plan.op(value) {
            Op::Embed { table } => pool.chunks(out, width, |r, out, scratch| {
                panel::read_row(s, self.weights.matrix(table), pass.tokens[r] as usize, out, scratch);
            }),
            Op::Norm { x, weight, size, eps } => {
                by_row(&|r, out| {
                    rowwise::norm(s, self.row(x, r), self.vector(weight), size as usize, eps, out)
                });
            }
            Op::Add { a, b } => by_row(&|r, out| rowwise::add(s, self.row(a, r), self.row(b, r), out)),
            Op::Scale { x, factor, weight } => {
                by_row(&|r, out| rowwise::scale(s, self.row(x, r), factor, self.vector(weight), out));
            }
            Op::SoftCap { x, cap } => by_row(&|r, out| rowwise::soft_cap(s, self.row(x, r), cap, out)),
            Op::Gate { gate, x, activation } => {
                by_row(&|r, out| rowwise::gate(s, self.row(gate, r), self.row(x, r), activation, out));
            }
            Op::Slice { x, start, .. } => {
                by_row(&|r, out| out.copy_from_slice(&self.row(x, r)[start as usize..][..width]));
            }
            Op::Rope(ref rope) => {
                let turns = self.turns(rope, pool, workspaces)?;
                pool.rows(out, width, |r, out| {
                    rowwise::rope(
                        s,
                        rope,
                        self.row(rope.x, r),
                        turns.row(r),
                        rope.position(pass.positions[r]),
                        out,
                    );
                });
            }
            Op::Hadamard { x, size } => {
                by_row(&|r, out| rowwise::hadamard(s, self.row(x, r), size as usize, out))
            }
            Op::CacheWrite { keys, values, cache: id } => {
                let entry = |r| (self.row(keys, r), self.row(values, r));
                cache::write(s, pool, pass, self.program[id], &mut memory.cache(id), 0, &entry);
            }
            Op::CacheAge { from, to, lag } => {
                self.cache_age((from, to), lag as usize, pool, workspaces, memory)?
            }
            Op::Attention(ref op) => workspaces.attention.attend(s, pool, &self.layer(op, memory), out)?,
            Op::Basis(BasisOp::Index { state, .. }) => basis::index(pass, &mut memory.state(state), out),
            Op::Basis(BasisOp::Write { keys, values, index, basis }) => {
                self.basis_write([keys, values, index], basis, pool, workspaces, memory)?
            }
            Op::Basis(BasisOp::Attention(ref op)) => {
                self.basis_attention(op, pool, workspaces, memory, out)?
            }
            Op::Conv { x, weight, state, activation } => {
                let conv =
                    recurrent::Conv { x: self.table(x), weight: self.weights.matrix(weight), activation };
                conv.run(s, pool, pass, &mut memory.state(state), out);
            }
            Op::DeltaNet(ref op) => {
                let [qkv, alpha, beta] = [op.qkv, op.alpha, op.beta].map(|value| self.table(value));
                let [decay, alpha_bias] = [op.decay, op.alpha_bias].map(|id| self.weights.vector(id));
                let delta = recurrent::Delta { op, qkv, alpha, beta, decay, alpha_bias };
                delta.run(s, pool, pass, &mut memory.state(op.state), out);
            }
            Op::Route { logits, .. } => by_row(&|r, out| rowwise::route(self.row(logits, r), out)),
            Op::ExpertSum { x, route, scales } => {
                by_row(&|r, out| {
                    rowwise::expert_sum(s, self.row(x, r), self.row(route, r), self.vector(scales), out)
                });
            }
            Op::Select { x } => by_row(&|r, out| out.copy_from_slice(self.row(x, pass.selected[r]))),
            Op::Store { x, buffer, column } => {
                let x = self.table(x);
                let stride = self.program[buffer].width as usize;
                let rows = memory.buffers[buffer.index()].view_mut().chunks_mut(stride);
                for (to, from) in rows.zip(x.values.chunks(x.width)) {
                    to[column as usize..][..x.width].copy_from_slice(from);
                }
            }
            Op::Load { buffer } => pass.load(self.program, memory, buffer, out),
            Op::MatMul { .. } | Op::ExpertMatMul { .. } | Op::Sample { .. } => {
                unreachable!("products are kernels of their own, and the runner draws")
            }
        }
        Ok(())
    }

    /// Every layer turns a row by the same angles, so they are worked out once a pass.
    fn turns<'w>(&self, rope: &Rope, pool: &mut Pool, workspaces: &'w mut Workspaces) -> Result<Table<'w>> {
        let frequencies = self.weights.vector(rope.frequencies);
        let positions = self.pass.positions;
        let turns = workspaces.turns.entry((rope.frequencies, rope.last_position)).or_default();
        let width = 2 * frequencies.len();
        if turns.is_empty() {
            let turns = at_least(turns, positions.len() * width)?;
            pool.rows(turns, width, |r, out| rowwise::turns(frequencies, rope.position(positions[r]), out));
        }
        Ok(Table { values: turns, width })
    }
}
