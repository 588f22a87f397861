//! The input of a group of matmuls: the fused prologue, and the dispatch that quantizes activations.

use weftline_kernels::fusion::Matmul;
use weftline_kernels::{Activation, Op, Value, WeightId};
use weftline_shaders::kernels::QuantizeActivations;
use weftline_shaders::parts::{ActivationLayout, Prologue, PrologueNorm};

use super::MatmulFusion;
use crate::lower::{Dispatch, Lowering, shader_activation};
use crate::resource::Resource;
use crate::weights::{CHUNK, Constant, Constants};

/// The most quads of values that a thread of `quantize_activations` has in flight.
const MAX_QUADS_IN_FLIGHT: u32 = 8;

/// What a kernel reads to get the input of a matmul.
#[derive(Clone, Copy)]
pub enum MatmulInput {
    /// The input itself.
    Plain(Value),
    /// The operands of the RMSNorm that makes the input.
    Normed { x: Value, weight: Option<WeightId>, eps: f32 },
    /// The operands of the gate that makes the input.
    Gated { x: Value, gate: Value, activation: Activation },
}

impl MatmulInput {
    pub fn x(self) -> Value {
        match self {
            Self::Plain(x) | Self::Normed { x, .. } | Self::Gated { x, .. } => x,
        }
    }
}

impl Lowering<'_> {
    /// Fuses the RMSNorm or gate that makes `value`, if only matmuls read `value`.
    pub(super) fn fuse_prologue(&mut self, value: Value) -> MatmulInput {
        if self.is_result(value) {
            return MatmulInput::Plain(value);
        }
        let width = self.plan.width(value);
        // An expert that reads only a part of the row could not normalize the row.
        let mut reads_whole_rows = true;
        for &reader in &self.readers[value.index()] {
            let Some(matmul) = Matmul::of(self.plan, reader) else { return MatmulInput::Plain(value) };
            reads_whole_rows &= self.program[matmul.weight].columns == width;
        }
        let input = match *self.plan.op(value) {
            Op::Norm { x, weight, size, eps } if size == width && reads_whole_rows => {
                MatmulInput::Normed { x, weight, eps }
            }
            Op::Gate { gate, x, activation } if self.plan.width(gate) == width => {
                MatmulInput::Gated { x, gate, activation }
            }
            _ => return MatmulInput::Plain(value),
        };
        self.fused.insert(value);
        input
    }

    /// Describes the fusion's input to a kernel, and adds a norm's weight to `constants`.
    pub(super) fn prologue(&self, fusion: &MatmulFusion, constants: &mut Constants) -> Prologue {
        let mut prologue = Prologue { columns: self.columns(fusion), norm: None, gate: None };
        match fusion.input {
            MatmulInput::Plain(_) => {}
            MatmulInput::Normed { weight, eps, .. } => {
                let weight = weight.map(|weight| constants.add(self.program, Constant::Floats(weight)));
                prologue.norm = Some(PrologueNorm { weight, eps: eps.into() });
            }
            MatmulInput::Gated { activation, .. } => prologue.gate = Some(shader_activation(activation)),
        }
        prologue
    }

    /// Binds the values that a kernel's prologue reads.
    pub(super) fn bind_prologue(&mut self, dispatch: Dispatch, input: MatmulInput) -> Dispatch {
        let dispatch = dispatch.reads("x", self.buffer_of(input.x()));
        match input {
            MatmulInput::Gated { gate, .. } => dispatch.reads("gate", self.buffer_of(gate)),
            _ => dispatch,
        }
    }

    /// The length of the fusion's weight rows.
    pub(super) fn columns(&self, fusion: &MatmulFusion) -> u32 {
        self.program[fusion.matmuls[0].weight].columns
    }

    /// The rows of the fusion's input. An MoE down projection has a row for each expert of each token.
    pub(super) fn input_rows(&self, fusion: &MatmulFusion) -> u32 {
        let x = fusion.input.x();
        self.tokens(x) * (self.plan.width(x) / self.columns(fusion))
    }

    /// Emits a dispatch that quantizes the fusion's input, and returns the buffer of the quantized activations.
    pub(super) fn quantize_activations(
        &mut self,
        fusion: &MatmulFusion,
        layout: ActivationLayout,
    ) -> Resource {
        let rows = self.input_rows(fusion);
        let activations = self.temporary(layout.row_words(), rows);
        let mut constants = Constants::default();
        let prologue = self.prologue(fusion, &mut constants);

        let chunks = prologue.columns.div_ceil(CHUNK);
        let quads = chunks * CHUNK / 4;
        let threads = quads.next_power_of_two().clamp(32, 256);
        let passes = quads.div_ceil(threads);
        // The few rows of a GEMV would leave the GPU idle, so each row is cut up, unless a norm needs it whole.
        let pieces = if fusion.rule.kernel.is_matvec() && prologue.norm.is_none() { passes } else { 1 };
        let quads_in_flight = (passes / pieces).min(MAX_QUADS_IN_FLIGHT);

        let params = QuantizeActivations { prologue, layout, chunks, threads, pieces, quads_in_flight };
        let dispatch = Dispatch::new(params, [rows, pieces, 1])
            .labelled(format!("quantize_activations {}", chunks * CHUNK));
        let dispatch = self
            .bind_prologue(dispatch, fusion.input)
            .reads("constants", self.constants(constants))
            .writes("activations", activations);
        self.dispatches.push(dispatch);
        activations
    }
}
