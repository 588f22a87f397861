//! Chooses how the GEMV kernel divides its work, from the matmul's shape and the device's limits alone.

use weftline_shaders::kernels::Matvec;
use weftline_shaders::parts::{ActivationEncoding, FusedLora, Glu, MatmulOperands, Prologue, Router};

use super::fused_input::FusedInputLayout;
use super::lora;
use super::shape::MatmulShape;
use super::teams::Teams;
use crate::capabilities::Capabilities;
use crate::rules::Kernel;

/// The most tokens that share one reading of the weights.
pub const MAX_TOKENS: u32 = 8;
/// The most words of weights that a thread has in flight.
pub const MAX_WORDS_IN_FLIGHT: u32 = 64;
/// The most batches of outputs that a workgroup makes.
const MAX_BATCHES: u32 = 8;
/// The most workgroups along the outputs, which keeps a grid well within its limit.
const MAX_OUTPUT_WORKGROUPS: u32 = 32_768;
/// With several tokens of more chunks than this, a dispatch that quantizes them is faster than a fused input. With only
/// two tokens, the limit is twice as high.
const MAX_FUSED_CHUNKS: u32 = 64;
/// Every workgroup repeats the work of a fused input, so with more workgroups for each multiprocessor than this, a
/// dispatch is cheaper.
const MAX_FUSING_WORKGROUPS: u32 = 16;
/// About as many workgroups of 512 threads as run at once on a multiprocessor.
const RESIDENT_LARGE_WORKGROUPS: u32 = 2;
/// About as many workgroups of 128 threads that hold their inputs as run at once on a multiprocessor.
const RESIDENT_HOLDING_WORKGROUPS: u32 = 4;
/// A prologue that starts with a norm holds all of its operands in registers, so a thread takes at most these quads.
const MAX_FIRST_NORM_PASSES: u32 = 4;

/// How a GEMV divides its work. A workgroup of `threads` consists of teams of `lanes` threads. In each of `batches`
/// batches, a team makes `team_outputs` outputs for each of `tokens` tokens.
#[derive(Clone, Copy)]
pub struct GemvTiling {
    threads: u32,
    lanes: u32,
    team_outputs: u32,
    pub tokens: u32,
    batches: u32,
    /// The most chunks of each weight row that a thread has in flight.
    max_prefetch: u32,
    encoding: ActivationEncoding,
    /// Whether a team's sums are added up with subgroup operations.
    subgroups: bool,
    /// Whether each workgroup quantizes the input for itself, which saves a dispatch.
    pub fuses_input: bool,
}

impl GemvTiling {
    pub fn new(device: &Capabilities, kernel: Kernel, shape: &MatmulShape) -> Self {
        let usual = Self::usual(device, kernel, shape);
        let is_int8 = usual.encoding == ActivationEncoding::Int8;
        let fusing = match shape.tokens {
            1 if usual.workgroups(shape) <= MAX_FUSING_WORKGROUPS * device.busy_workgroups() => {
                Some(usual.with_resident_workgroups(device, shape))
            }
            2..=MAX_TOKENS if is_int8 && shape.routing.is_none() => {
                usual.with_few_large_workgroups(device, shape)
            }
            _ => None,
        };
        if let Some(tiling) = fusing
            && tiling.fused_input_fits(device, shape)
            && (!shape.has_first_norm || tiling.affords_first_norm(shape))
        {
            return Self { fuses_input: true, ..tiling };
        }
        if is_int8 { usual.with_held_inputs(device, shape) } else { usual }
    }

    /// The outputs that a workgroup makes for one token.
    pub fn outputs(self) -> u32 {
        self.batches * self.batch_outputs()
    }

    /// The kernel's parameters. `prologue` must be given exactly if the tiling fuses the input.
    pub fn params(
        self,
        shape: &MatmulShape,
        operands: MatmulOperands,
        prologue: Option<Prologue>,
        gate: Option<Glu>,
        gate_biases: Option<[u32; 2]>,
        lora: Option<FusedLora>,
    ) -> Matvec {
        debug_assert!(self.batches == 1 || self.loads_whole_rows(shape));
        Matvec {
            operands,
            fused_input: prologue.map(|prologue| self.input_layout(shape).params(prologue)),
            router: shape.router,
            lora,
            gate,
            gate_biases,
            threads: self.threads,
            lanes: self.lanes,
            team_outputs: self.team_outputs,
            tokens: self.tokens,
            batches: self.batches,
            prefetch: self.prefetch(shape),
            holds_inputs: self.batches > 1 && !self.fuses_input,
            subgroups: self.subgroups,
            in_browser: cfg!(target_arch = "wasm32"),
        }
    }

    /// The tiling with one batch, and without a fused input.
    fn usual(device: &Capabilities, kernel: Kernel, shape: &MatmulShape) -> Self {
        let step_tokens = if shape.routing.is_some() { 1 } else { shape.tokens.min(MAX_TOKENS) };
        let Teams { threads, lanes, team_outputs, tokens, max_prefetch } = match step_tokens {
            1 => Teams::for_one_token(device, shape),
            _ => Teams::for_several_tokens(device, shape, step_tokens),
        };

        // Each output of each token needs a thread to finish it, and a subgroup must not span two teams.
        let subgroup = device.subgroup.filter(|_| matches!(kernel, Kernel::MatVecSubgroup(_)));
        let lanes = lanes.max(tokens * team_outputs).max(subgroup.map_or(1, u32::next_power_of_two));
        let mut tiling = Self {
            threads,
            lanes,
            team_outputs,
            tokens,
            batches: 1,
            max_prefetch,
            encoding: kernel.encoding(),
            subgroups: subgroup.is_some(),
            fuses_input: false,
        };
        while shape.outputs.div_ceil(tiling.outputs()) > MAX_OUTPUT_WORKGROUPS
            && tiling.team_outputs < lanes / tokens
        {
            tiling.team_outputs *= 2;
        }
        while tiling.workgroup_bytes(shape) > device.workgroup_memory {
            tiling.threads /= 2;
            tiling.lanes = tiling.lanes.min(tiling.threads);
        }
        tiling
    }

    /// Lets each workgroup make several batches from one fused input, if that input is long and there would be many
    /// waves of workgroups to repeat it.
    fn with_resident_workgroups(self, device: &Capabilities, shape: &MatmulShape) -> Self {
        let batches = self.workgroups(shape).div_ceil(2 * device.compute_units);
        let pays = shape.chunks >= 128 && (4..=MAX_BATCHES).contains(&batches);
        if pays && self.loads_whole_rows(shape) { Self { batches, ..self } } else { self }
    }

    /// A tiling with few large workgroups of few tokens each, in which a fused int8 input is cheap. The weights are
    /// read again for each tile of tokens, but by neighbouring workgroups, and so from the GPU's cache.
    fn with_few_large_workgroups(self, device: &Capabilities, shape: &MatmulShape) -> Option<Self> {
        let two_tokens = Self {
            threads: device.threads.min(512),
            lanes: shape.chunks.next_power_of_two().clamp(8, 32),
            team_outputs: 2 / shape.matrices,
            tokens: 2,
            max_prefetch: u32::MAX,
            ..self
        };
        let max_chunks = if shape.tokens == 2 { 2 * MAX_FUSED_CHUNKS } else { MAX_FUSED_CHUNKS };
        if shape.chunks > max_chunks || !two_tokens.loads_whole_rows(shape) {
            return None;
        }
        // A second wave of workgroups costs more than a third row for each team. A gate's rows come in pairs.
        let wider = Self { team_outputs: 3 / shape.matrices, ..two_tokens };
        for tiling in [two_tokens, wider] {
            if tiling.workgroups(shape) <= RESIDENT_LARGE_WORKGROUPS * device.compute_units {
                return Some(tiling);
            }
        }
        let taller = Self { tokens: shape.tokens.min(4), ..two_tokens };
        let batches = taller.workgroups(shape).div_ceil(device.busy_workgroups());
        if batches > MAX_BATCHES {
            return None;
        }
        Some(Self { batches, ..taller })
    }

    /// If a thread has only one chunk of each token, it can hold those chunks in registers for several batches.
    fn with_held_inputs(self, device: &Capabilities, shape: &MatmulShape) -> Self {
        if self.tokens == 1 || shape.chunks > self.lanes {
            return self;
        }
        let resident = RESIDENT_HOLDING_WORKGROUPS * device.busy_workgroups();
        let batches = (self.workgroups(shape) / resident).clamp(1, MAX_BATCHES);
        Self { batches, ..self }
    }

    /// The outputs that a workgroup makes for one token in one batch.
    fn batch_outputs(self) -> u32 {
        self.threads / self.lanes * self.team_outputs
    }

    fn workgroups(self, shape: &MatmulShape) -> u32 {
        shape.outputs.div_ceil(self.outputs()).saturating_mul(shape.token_tiles(self.tokens))
    }

    /// The chunks of each weight row that a thread has in flight.
    fn prefetch(self, shape: &MatmulShape) -> u32 {
        let words = shape.bits * shape.matrices * self.team_outputs;
        (MAX_WORDS_IN_FLIGHT / words).clamp(1, shape.chunks.div_ceil(self.lanes).min(self.max_prefetch))
    }

    /// Whether a team has all of its weight rows in flight at once.
    fn loads_whole_rows(self, shape: &MatmulShape) -> bool {
        self.prefetch(shape) * self.lanes >= shape.chunks
    }

    /// The bytes of workgroup memory for the teams' partial sums, LoRA and routing, without a fused input.
    fn workgroup_bytes(self, shape: &MatmulShape) -> u32 {
        let partial_sums = self.tokens * shape.matrices * self.batch_outputs() * (self.lanes + 1);
        let subgroup_sizes = if self.subgroups { self.threads } else { 0 };
        let lora_bytes = lora::workgroup_bytes(shape.lora_ranks, self.threads, self.tokens);
        4 * (partial_sums + subgroup_sizes) + lora_bytes + shape.router.map_or(0, Router::workgroup_bytes)
    }

    fn input_layout(self, shape: &MatmulShape) -> FusedInputLayout {
        let Self { encoding, threads, tokens, .. } = self;
        FusedInputLayout { encoding, threads, tokens, chunks: shape.chunks }
    }

    /// Whether the threads have the registers for a prologue that starts with a norm.
    fn affords_first_norm(self, shape: &MatmulShape) -> bool {
        8 * shape.chunks * self.tokens <= MAX_FIRST_NORM_PASSES * self.threads
    }

    /// Whether a workgroup has the memory to quantize its own tokens.
    fn fused_input_fits(self, device: &Capabilities, shape: &MatmulShape) -> bool {
        // A first norm takes a word for each quad or thread, and up to a quarter more for padding and sums.
        let first_norm_bytes =
            if shape.has_first_norm { 5 * self.threads.max(8 * self.tokens * shape.chunks) + 32 } else { 0 };
        let input_bytes = self.input_layout(shape).workgroup_bytes() + first_norm_bytes;
        self.workgroup_bytes(shape) + input_bytes <= device.workgroup_memory
    }
}
