//! Lowers matmuls to GEMV and GEMM kernels, with operator fusion.
//!
//! [`weftline_kernels::fusion`] finds the matmuls that share an input, and their prologues and epilogues. This module
//! decides how much of that the chosen kernel can fuse.

mod coop_gemm;
mod emit;
mod expert_glu;
mod expert_sum;
mod experts;
mod fused_input;
mod gemm;
mod gemv;
mod input;
mod lora;
mod operands;
mod quantize;
mod segments;
mod shape;
mod teams;
mod tiled;

use std::collections::{HashMap, HashSet};

use weftline_kernels::fusion::{self, EpilogueOp, Matmul, MatmulGroup};
use weftline_kernels::{Precision, Result, Value, WeightId};
use weftline_shaders::parts::{Activation, Glu};

use self::expert_sum::FusedExpertSum;
use self::experts::Routing;
use self::input::MatmulInput;
use super::{Lowering, shader_activation};
use crate::rules::{Kernel, Rule, Work};
use crate::weights::{CHUNK, GROUP_LIMITS};

/// A GEMV beats a GEMM up to this many tokens, and this many multiplications for each multiprocessor.
const SMALL_TOKENS: u32 = 32;
const SMALL_PRODUCTS: u64 = 3_500_000;

/// Matmuls with one input, and the ops that are fused into their kernel.
pub struct MatmulFusion {
    rule: Rule,
    input: MatmulInput,
    /// With an epilogue, `out` is the epilogue's value. With a gate, the gate matrix comes before the up matrix.
    matmuls: Vec<Matmul>,
    routing: Option<Routing>,
    /// Whether the kernel makes the route, instead of reading it.
    has_router: bool,
    /// Set if the kernel sums the experts' results. The epilogue then applies to that sum.
    expert_sum: Option<FusedExpertSum>,
    epilogue: Option<Epilogue>,
}

/// The op that a kernel applies to its outputs before it stores them.
#[derive(Clone, Copy)]
enum Epilogue {
    /// Adds this value to the outputs of the only matmul.
    Residual(Value),
    /// Joins the outputs of the gate matmul and the up matmul, after adding the experts' `biases` to each. Only a GEMV
    /// has biases, or any unit but a plain one.
    Gate { unit: Glu, biases: Option<[WeightId; 2]> },
}

impl MatmulFusion {
    fn gate(&self) -> Option<Glu> {
        match self.epilogue {
            Some(Epilogue::Gate { unit, .. }) => Some(unit),
            _ => None,
        }
    }

    /// The activation of a plain gate, which is the only kind that a GEMM fuses.
    fn gate_activation(&self) -> Option<Activation> {
        match self.gate()? {
            Glu::Plain { activation } => Some(activation),
            _ => None,
        }
    }

    fn gate_biases(&self) -> Option<[WeightId; 2]> {
        match self.epilogue {
            Some(Epilogue::Gate { biases, .. }) => biases,
            _ => None,
        }
    }

    fn residual(&self) -> Option<Value> {
        match self.epilogue {
            Some(Epilogue::Residual(residual)) => Some(residual),
            _ => None,
        }
    }
}

impl Lowering<'_> {
    /// Chooses the kernel and the fused ops of each group of matmuls. A fusion's key is its first matmul.
    pub(super) fn fuse_matmuls(&mut self) -> Result<HashMap<Value, MatmulFusion>> {
        let mut fusions = HashMap::new();
        let mut unstored = HashSet::new();
        let can_fuse_lora = |matmuls: &[Matmul]| self.can_fuse_lora(matmuls);
        let outputs = self.bucket.outputs;
        let groups =
            fusion::find_groups_with_lora(self.program, self.plan, outputs, GROUP_LIMITS, &can_fuse_lora);
        for group in groups {
            let routing = group.route.map(|route| self.routing(route));
            let rule = self.choose_matmul_rule(&group.matmuls(), routing)?;
            let found = self.fuse_epilogue(&group, rule.kernel);
            let (matmuls, epilogue) = match found.or_else(|| self.fuse_expert_glu(&group, rule.kernel)) {
                Some((matmuls, epilogue)) => (matmuls, Some(epilogue)),
                None => (group.matmuls(), None),
            };
            let input = self.fuse_prologue(&group, &mut unstored);
            let mut fusion =
                MatmulFusion { rule, input, matmuls, routing, has_router: false, expert_sum: None, epilogue };
            self.fuse_expert_sum(&mut fusion);
            if let Some(routing) = routing
                && fusion.expert_sum.is_none()
                && fusion.input.is_simple()
            {
                fusion.has_router = self.fuse_router(routing, rule.kernel, group.position());
            }
            for matmul in fusion.matmuls.iter().chain(&group.matmuls()) {
                self.fused.insert(matmul.out);
            }
            fusions.insert(group.position(), fusion);
        }
        Ok(fusions)
    }

    /// The rule for `matmuls`, which share their input.
    fn choose_matmul_rule(&self, matmuls: &[Matmul], routing: Option<Routing>) -> Result<Rule> {
        let device = &self.target.device;
        let tokens = self.tokens(matmuls[0].x);
        let weight = &self.program[matmuls[0].weight];
        let chunks = weight.columns.div_ceil(CHUNK);
        let quantized = weight.format.coding().is_some();
        let work = Work::Matmul {
            quantized,
            expert_tokens: routing.map(|routing| routing.tokens_per_expert(tokens)),
            fills_subgroup: device.subgroup.is_some_and(|threads| chunks >= threads),
        };

        // A small GEMM spends most of its time on starting and on adding up its splits. The int8 GEMV is then faster,
        // although it reads the weights again for every few tokens.
        let rows: u64 = matmuls.iter().map(|matmul| u64::from(self.program[matmul.weight].rows)).sum();
        let products = u64::from(tokens) * rows * u64::from(weight.columns);
        let is_small = tokens <= SMALL_TOKENS && products <= SMALL_PRODUCTS * u64::from(device.compute_units);
        let has_int8 = quantized && device.packed_dot && self.bucket.precision == Precision::Fast;
        self.choose(work, if is_small && has_int8 { tokens.min(gemv::MAX_TOKENS) } else { tokens })
    }

    /// The first op of the group's epilogue, if `kernel` can fuse it, with the matmuls pointed at that op's value.
    fn fuse_epilogue(&self, group: &MatmulGroup, kernel: Kernel) -> Option<(Vec<Matmul>, Epilogue)> {
        let [result] = &group.results[..] else { return None };
        match *result.epilogue.first()? {
            EpilogueOp::Add { out, residual } if group.route.is_none() => {
                Some((vec![Matmul { out, ..result.matmul }], Epilogue::Residual(residual)))
            }
            EpilogueOp::Gate { out, gate, activation }
                if kernel.fuses_gate() && self.are_laid_out_alike(gate, result.matmul) =>
            {
                let matmuls = vec![Matmul { out, ..gate }, Matmul { out, ..result.matmul }];
                let unit = Glu::Plain { activation: shader_activation(activation) };
                Some((matmuls, Epilogue::Gate { unit, biases: None }))
            }
            _ => None,
        }
    }

    /// Whether one thread can read the same row of both matrices with the same code.
    fn are_laid_out_alike(&self, gate: Matmul, up: Matmul) -> bool {
        let [gate_shard] = self.placement.shards(gate.weight) else { return false };
        let [up_shard] = self.placement.shards(up.weight) else { return false };
        gate_shard.buffer == up_shard.buffer
            && gate_shard.layout == up_shard.layout
            && gate_shard.rows == up_shard.rows
            && gate.bias.is_none()
            && up.bias.is_none()
    }
}
