//! The ops that run as dispatches of their own.

use weftline_kernels::{BasisOp, DeltaNet, Op, Value, WeightId};
use weftline_shaders::{Params, params};

use super::{Dispatch, Lowering, activation_name};
use crate::resource::Resource;
use crate::weights::{Constant, Constants, Shard};

/// More than the taps of any convolution.
const CONV_TILE_ROWS: u32 = 8;

impl Lowering<'_> {
    pub(super) fn single(&mut self, value: Value) {
        let plan = self.plan;
        let rows = self.rows(value);
        let width = plan.width(value);
        let dispatch = match *plan.op(value) {
            Op::Embed { table } => return self.embed(value, table),
            Op::Sample { logits } => return self.sample(logits),
            Op::Rope(ref rope) => return self.rope(value, rope),
            Op::Hadamard { x, size } => return self.hadamard(value, x, size),
            Op::CacheAge { from, to, lag } => return self.cache_age(from, to, lag),
            Op::Basis(BasisOp::Index { state, rows }) => return self.basis_index(value, state, rows),
            Op::Basis(BasisOp::Write { keys, values, index, basis }) => {
                return self.basis_write(keys, values, index, basis);
            }
            Op::Basis(BasisOp::Attention(ref op)) => return self.basis_attention(value, op),
            Op::Select { x } if self.bucket.selects_all && !self.outlives_step(value) => {
                let home = self.home(x);
                self.homes.insert(value, home);
                return;
            }
            Op::Store { x, buffer, column } => {
                let store =
                    self.map(value, x, params! { out_width: self.program[buffer].width, start: column });
                return self
                    .dispatches
                    .push(store.reads("rows", Resource::Rows).writes("out", Resource::Buffer(buffer)));
            }
            Op::Load { buffer } => {
                let kept = self.program[buffer].rows.min(self.target.capacity.tokens);
                Dispatch::new("map", params! { op: "load", width, kept }, [width.div_ceil(256), rows, 1])
                    .reads("x", Resource::Buffer(buffer))
                    .reads("rows", Resource::Rows)
            }
            Op::Select { x } => self.map(value, x, params! {}).reads("selected", Resource::Selected),
            Op::Add { a, b } => self.map(value, a, params! {}).reads("other", self.home(b)),
            Op::SoftCap { x, cap } => self.map(value, x, params! { cap }),
            Op::Slice { x, start, .. } => self.map(value, x, params! { start, x_width: plan.width(x) }),
            Op::Scale { x, factor, weight } => {
                let period = weight.map(|weight| self.program[weight].columns);
                self.map(value, x, params! { factor, period })
                    .reads("constants", self.constant(weight.map(Constant::Floats)))
            }
            Op::Gate { gate, x, activation } => {
                let params =
                    params! { activation: activation_name(activation), whole_row: plan.width(gate) == 1 };
                self.map(value, x, params).reads("other", self.home(gate))
            }
            Op::ExpertSum { x, route, scales } => {
                let sum = self
                    .map(value, x, params! { chosen: plan.width(route) / 2 })
                    .reads("other", self.home(route));
                sum.reads("constants", self.constant(scales.map(Constant::Floats)))
            }
            Op::Norm { x, weight, size, eps } => {
                let params =
                    params! { width, size, eps, threads: (size / 4).next_power_of_two().clamp(32, 256) };
                let norm = Dispatch::new("norm", params, [width / size, rows, 1]).reads("x", self.home(x));
                norm.reads("constants", self.constant(weight.map(Constant::Floats)))
            }
            Op::Conv { x, weight, state, activation } => {
                let params = params! {
                    channels: width, taps: self.program[weight].columns, tile_rows: CONV_TILE_ROWS, activation: activation_name(activation),
                };
                Dispatch::new("conv", params, [width.div_ceil(64), self.bucket.tiles(CONV_TILE_ROWS), 1])
                    .reads("spans", Resource::Spans)
                    .reads("rows", Resource::Rows)
                    .reads("x", self.home(x))
                    .reads("constants", self.constant(Some(Constant::Floats(weight))))
                    .writes("state", Resource::State(state))
            }
            Op::DeltaNet(ref net) => self.delta_net(net),
            Op::Route { logits, count } => {
                let experts = plan.width(logits);
                let params =
                    params! { experts, chosen: count, threads: experts.next_power_of_two().clamp(32, 256) };
                Dispatch::new("route", params, [rows, 1, 1]).reads("logits", self.home(logits))
            }
            // These always head a fusion, or belong to one.
            Op::MatMul { .. } | Op::ExpertMatMul { .. } | Op::CacheWrite { .. } | Op::Attention(_) => return,
        };
        let dispatch =
            dispatch.labelled(format!("{} {width}", plan.op(value).name())).writes("out", self.home(value));
        self.dispatches.push(dispatch);
    }

    /// If every row is selected, a result that is only a selection needs no copy: its input is made in its place.
    pub(super) fn fuse_selections(&mut self, ops: &[Value]) {
        for &value in ops {
            if let Op::Select { x } = *self.plan.op(value)
                && self.bucket.selects_all
                && self.outlives_step(value)
                && self.only_reader(x) == Some(value)
            {
                let home = self.home(value);
                self.homes.insert(x, home);
                self.fused.insert(value);
            }
        }
    }

    /// A thread for each value that the op makes, or else for each of `x`.
    fn map(&mut self, value: Value, x: Value, params: Params) -> Dispatch {
        let width = Some(self.plan.width(value)).filter(|&width| width > 0).unwrap_or(self.plan.width(x));
        let op = self.plan.op(value).name();
        let grid = [width.div_ceil(256), self.rows(value), 1];
        Dispatch::new("map", params, grid)
            .labelled(op.into())
            .with(params! { op, width })
            .reads("x", self.home(x))
    }

    fn embed(&mut self, value: Value, table: WeightId) {
        for shard in self.placement.shards(table) {
            let &Shard { layout, buffer, offset, first_row, rows, .. } = shard;
            let params = params! {
                formats: vec![layout.params()], chunks: layout.chunks, stride: layout.row_bytes() / 16,
                offset: (offset / 16) as u32, first_row, row_count: rows, width: self.plan.width(value),
                factor_word: shard.factor_word(),
            };
            let embed = Dispatch::new("embed", params, [layout.chunks.div_ceil(64), self.bucket.rows, 1])
                .labelled(format!("embed {}", layout.format))
                .reads("weights", Resource::Weights(buffer))
                .reads("rows", Resource::Rows)
                .writes("out", self.home(value));
            self.dispatches.push(embed);
        }
    }

    fn delta_net(&mut self, net: &DeltaNet) -> Dispatch {
        let mut constants = Constants::default();
        let heads = self.plan.width(net.alpha);
        let params = params! {
            heads, key_heads: net.key_heads, head_size: net.head_size, eps: net.eps, batch: (1024 / net.head_size).min(8),
            decay: constants.add(self.program, Constant::Floats(net.decay)),
            alpha_bias: constants.add(self.program, Constant::Floats(net.alpha_bias)),
        };
        Dispatch::new("delta_net", params, [net.head_size.div_ceil(32), heads, self.bucket.sequences])
            .reads("spans", Resource::Spans)
            .reads("rows", Resource::Rows)
            .reads("qkv", self.home(net.qkv))
            .reads("alpha", self.home(net.alpha))
            .reads("beta", self.home(net.beta))
            .reads("constants", self.constants(constants))
            .writes("state", Resource::State(net.state))
    }
}
