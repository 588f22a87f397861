//! Lowers the ops with a recurrent state: the causal convolution, and the gated delta rule with the convolution
//! before it fused in.

use weftline_kernels::{Activation, DeltaNet, Op, StateId, Value, WeightId};
use weftline_shaders::Access;
use weftline_shaders::kernels::{self, DeltaPrepare, DeltaScan, DeltaStep, MapOp};
use weftline_shaders::parts::{DeltaInputs, DeltaShape, FusedConv};

use super::{Bucket, Dispatch, Lowering, shader_activation};
use crate::resource::Resource;
use crate::weights::{Constant, Constants};

/// The tokens in a tile of the convolution, which are more than the history of any convolution.
const CONV_TILE_ROWS: u32 = weftline_kernels::MAX_TAPS;

/// An [`Op::Conv`].
#[derive(Clone, Copy)]
pub struct Conv {
    pub x: Value,
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub state: StateId,
    pub activation: Activation,
}

impl Lowering<'_> {
    /// Fuses each convolution into the recurrent op that follows it, if nothing else reads the convolution's result.
    pub(super) fn fuse_convolutions(&mut self, ops: &[Value]) {
        let plan = self.plan;
        let is_recurrent =
            |&value: &Value| matches!(plan.op(value), Op::Conv { .. } | Op::DeltaNet(_) | Op::Mamba2(_));
        let recurrent_ops: Vec<_> = ops.iter().copied().filter(is_recurrent).collect();
        for &[first, second] in recurrent_ops.array_windows() {
            let Op::Conv { weight, bias, state, .. } = *plan.op(first) else { continue };
            let history = self.program[weight].columns - 1;
            let can_fuse = match plan.op(second) {
                Op::DeltaNet(net) => {
                    let fits = self.has_few_tokens() || history <= self.delta_scan(net).chunk;
                    net.qkv == first && net.state != state && bias.is_none() && fits
                }
                Op::Mamba2(op) => op.xbc == first && op.state != state && self.bucket.decodes,
                _ => false,
            };
            if can_fuse && self.only_reader(first) == Some(second) {
                self.fused.insert(first);
            }
        }
    }

    /// The dispatch of a convolution that is not fused.
    ///
    /// `dynamic_taps` holds each token's kernels, for an [`Op::DynamicConv`].
    pub(super) fn conv(&mut self, conv: Conv, dynamic_taps: Option<Value>) -> Dispatch {
        let channels = self.plan.width(conv.x);
        let mut constants = Constants::default();
        let FusedConv { taps, bias, activation, .. } = self.conv_params(conv, &mut constants);
        let dynamic_heads = dynamic_taps.map(|kernels| self.plan.width(kernels) / taps);
        let kernel =
            kernels::Conv { channels, taps, bias, dynamic_heads, tile_rows: CONV_TILE_ROWS, activation };
        let grid = [channels.div_ceil(kernels::Conv::THREADS), self.bucket.tiles(CONV_TILE_ROWS), 1];
        Dispatch::new(kernel, grid)
            .reads("spans", Resource::Spans)
            .reads("rows", Resource::Rows)
            .reads("x", self.buffer_of(conv.x))
            .reads("weight", self.constants(constants))
            .reads("dynamic_taps", dynamic_taps.map(|kernels| self.buffer_of(kernels)))
            .writes("state", Resource::State(conv.state))
    }

    /// Describes `conv` to a kernel, and adds its weights and then its biases to `constants`.
    pub(super) fn conv_params(&self, conv: Conv, constants: &mut Constants) -> FusedConv {
        FusedConv {
            taps: self.program[conv.weight].columns,
            weight: constants.add(self.program, Constant::Floats(conv.weight)),
            bias: conv.bias.map(|bias| constants.add(self.program, Constant::Floats(bias))),
            activation: shader_activation(conv.activation),
        }
    }

    /// Emits the dispatches of the delta rule that makes `value`.
    pub(super) fn delta_net(&mut self, value: Value, net: &DeltaNet) {
        if self.has_few_tokens() {
            self.delta_step(value, net);
        } else {
            self.chunked_delta_net(value, net);
        }
    }

    /// Whether the sequences have so few tokens that the delta rule is faster token by token than in chunks. That is
    /// so in decoding and in draft verification.
    fn has_few_tokens(&self) -> bool {
        const MAX_SEQUENCE_TOKENS: u32 = 16;
        const MAX_STEP_TOKENS: u32 = 64;
        let Bucket { decodes, rows, sequences, .. } = self.bucket;
        decodes || rows <= (MAX_SEQUENCE_TOKENS * sequences).min(MAX_STEP_TOKENS)
    }

    fn delta_step(&mut self, value: Value, net: &DeltaNet) {
        let shape = self.delta_shape(net);
        let rows = self.tokens(value);
        let mut constants = Constants::default();
        let columns = self.target.device.usual_threads() / DeltaStep::LANES;
        let decodes = self.bucket.decodes;
        let inputs = self.delta_inputs(net, &mut constants);
        let mut kernel = DeltaStep { shape, columns, tokens: if decodes { 1 } else { 4 }, decodes, inputs };
        while kernel.tokens > 1 && kernel.workgroup_bytes() > self.target.device.workgroup_memory {
            kernel.tokens /= 2;
        }
        let grid = [shape.head_size.div_ceil(columns), shape.heads, rows];
        let dispatch = self
            .bind_delta_inputs(Dispatch::new(kernel, grid), net, constants, Access::Read)
            .writes("state", Resource::State(net.state))
            .writes("out", self.buffer_of(value));
        self.dispatches.push(dispatch);
        if let Some(conv) = self.fused_conv(net.qkv) {
            self.advance_history(conv);
        }
    }

    /// Emits the dispatch that appends the step's tokens to the history of the fused convolution `conv`.
    pub(super) fn advance_history(&mut self, conv: Conv) {
        let width = self.plan.width(conv.x);
        let op = MapOp::PushHistory { length: self.program[conv.weight].columns - 1 };
        let dispatch = self
            .map_dispatch(op, width, self.tokens(conv.x))
            .labelled(format!("conv_history {width}"))
            .reads("x", self.buffer_of(conv.x))
            .reads("rows", Resource::Rows)
            .writes("out", Resource::State(conv.state));
        self.history_updates.push((self.dispatches.len(), conv.state));
        self.dispatches.push(dispatch);
    }

    /// Moves each update of a convolution's history behind the dispatch that follows it. Nothing in the step waits for
    /// the update, so it then overlaps that dispatch instead of delaying its launch.
    pub(super) fn postpone_history_updates(&mut self) {
        for &(at, state) in &self.history_updates {
            if let Some(next) = self.dispatches.get(at + 1)
                && !next.resources.contains(&Resource::State(state))
            {
                self.dispatches.swap(at, at + 1);
            }
        }
    }

    fn chunked_delta_net(&mut self, value: Value, net: &DeltaNet) {
        let shape = self.delta_shape(net);
        let scan = self.delta_scan(net);
        let mut constants = Constants::default();
        let prepare =
            DeltaPrepare { shape, inputs: self.delta_inputs(net, &mut constants), chunk: scan.chunk };
        let prepared = self.temporary(prepare.row_words(), self.tokens(value));

        let grid = [shape.key_heads, self.bucket.tiles(scan.chunk), 1];
        let dispatch = self
            .bind_delta_inputs(Dispatch::new(prepare, grid), net, constants, Access::Write)
            .reads("spans", Resource::Spans)
            .writes("out", prepared);
        self.dispatches.push(dispatch);

        let grid = [shape.head_size.div_ceil(DeltaScan::COLUMNS), shape.heads, self.bucket.sequences];
        let dispatch = Dispatch::new(scan, grid)
            .reads("spans", Resource::Spans)
            .reads("rows", Resource::Rows)
            .reads("prepared", prepared)
            .writes("state", Resource::State(net.state))
            .writes("out", self.buffer_of(value));
        self.dispatches.push(dispatch);
    }

    fn delta_shape(&self, net: &DeltaNet) -> DeltaShape {
        DeltaShape {
            heads: self.plan.width(net.alpha),
            key_heads: net.key_heads,
            key_head_repeats: net.key_head_repeats,
            head_size: net.head_size,
        }
    }

    fn delta_scan(&self, net: &DeltaNet) -> DeltaScan {
        DeltaScan::new(self.delta_shape(net), self.target.device.workgroup_memory)
    }

    /// The convolution that makes `value`, if it is fused.
    pub(super) fn fused_conv(&self, value: Value) -> Option<Conv> {
        match *self.plan.op(value) {
            Op::Conv { x, weight, bias, state, activation } if self.fused.contains(&value) => {
                Some(Conv { x, weight, bias, state, activation })
            }
            _ => None,
        }
    }

    /// Describes the inputs of `net` to a kernel, and adds the vectors that the kernel reads to `constants`.
    fn delta_inputs(&self, net: &DeltaNet, constants: &mut Constants) -> DeltaInputs {
        DeltaInputs {
            eps: net.eps.into(),
            decay: constants.add(self.program, Constant::Floats(net.decay)),
            alpha_bias: constants.add(self.program, Constant::Floats(net.alpha_bias)),
            conv: self.fused_conv(net.qkv).map(|conv| self.conv_params(conv, constants)),
        }
    }

    fn bind_delta_inputs(
        &mut self,
        dispatch: Dispatch,
        net: &DeltaNet,
        constants: Constants,
        history_access: Access,
    ) -> Dispatch {
        let conv = self.fused_conv(net.qkv);
        let fusion = if conv.is_some() { " conv+" } else { "" };
        let label = format!("{} {}{fusion}", dispatch.label, self.plan.width(net.qkv));
        dispatch
            .labelled(label)
            .reads("rows", Resource::Rows)
            .reads("qkv", self.buffer_of(conv.map_or(net.qkv, |conv| conv.x)))
            .reads("alpha", self.buffer_of(net.alpha))
            .reads("beta", self.buffer_of(net.beta))
            .reads("constants", self.constants(constants))
            .binds("history", conv.map(|conv| Resource::State(conv.state)), history_access)
    }
}
