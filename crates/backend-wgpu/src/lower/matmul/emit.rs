//! Turns a fusion of matmuls into dispatches.

use std::collections::HashMap;

use weftline_kernels::fusion::Matmul;
use weftline_shaders::kernels::{self, KernelParams, MatmulCoop, MatmulReduce};

use super::coop_gemm::CoopTiling;
use super::tiled::{MatmulTiling, TiledMatmul};
use super::{MatmulFusion, segments};
use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;
use crate::weights::{Constant, Constants};

impl Lowering<'_> {
    /// Emits a dispatch for each buffer that holds weights of `fusion`.
    pub(in crate::lower) fn matmul(&mut self, fusion: &MatmulFusion) {
        let program = self.program;
        let expert_rows = |matmul: Matmul| Some(program[matmul.weight].rows / fusion.routing?.experts);
        let columns = self.columns(fusion);
        // Dispatches with the same tiles share their quantized activations, which are made when first needed.
        let mut quantized = HashMap::new();
        for weights in segments::divide(fusion, self.placement, expert_rows) {
            let tiled = self.tile_matmul(fusion, weights);
            let mut constants = Constants::default();
            let mut dispatch = Dispatch::new(self.matmul_params(&tiled, &mut constants), tiled.grid())
                .labelled(tiled.label(columns))
                .reads("weights", Resource::Weights(tiled.weights.buffer));
            dispatch.bytes = tiled.weight_bytes();
            dispatch.flops = tiled.flops(columns);
            dispatch.multiplies_in_f16 = fusion.rule.multiplies_in_f16();

            if tiled.tiling.fuses_input() {
                dispatch = self.bind_prologue(dispatch, &fusion.input);
            } else {
                let key = (tiled.activations, tiled.tokens());
                let input = *quantized.entry(key).or_insert_with(|| self.quantize_activations(&tiled));
                dispatch =
                    dispatch.reads("activations", input.activations).reads("input_factors", input.factors);
            }
            dispatch = self.bind_fused_lora(dispatch, &tiled);
            if let Some(routing) = fusion.routing {
                dispatch = match tiled.tiling {
                    _ if fusion.has_router => self.bind_router(dispatch, routing.route),
                    MatmulTiling::Gemv(_) | MatmulTiling::ExpertSum(_) => {
                        dispatch.reads("route", self.buffer_of(routing.route))
                    }
                    _ => dispatch.reads("tiles", self.tile_table(routing, tiled.tokens())),
                };
            }
            if let MatmulTiling::CoopGemm(tiling) = tiled.tiling
                && tiling.splits > 1
            {
                self.push_and_reduce(dispatch, &tiled, tiling);
            } else {
                self.push_with_outputs(dispatch, &tiled, constants);
            }
        }
    }

    /// The kernel's parameters. The biases and the prologue's weights that the kernel reads are added to `constants`.
    fn matmul_params(&self, tiled: &TiledMatmul, constants: &mut Constants) -> KernelParams {
        let fusion = tiled.fusion;
        match tiled.tiling {
            MatmulTiling::ExpertSum(sum) => {
                let prologue = self.prologue(fusion, constants);
                let [scales, biases] = [sum.scales, sum.biases]
                    .map(|vector| Some(constants.add(self.program, Constant::Floats(vector?))));
                sum.params(self.operands(tiled, constants), prologue, scales, biases).into()
            }
            MatmulTiling::Gemv(tiling) => {
                let prologue = tiling.fuses_input.then(|| self.prologue(fusion, constants));
                let add = |bias| constants.add(self.program, Constant::Floats(bias));
                let gate_biases = fusion.gate_biases().map(|biases| biases.map(add));
                let operands = self.operands(tiled, constants);
                tiling
                    .params(&tiled.shape, operands, prologue, fusion.gate(), gate_biases, tiled.lora.clone())
                    .into()
            }
            MatmulTiling::Gemm(tile) => kernels::Matmul::new(self.operands(tiled, constants), tile).into(),
            MatmulTiling::CoopGemm(CoopTiling { matrices, tile, splits }) => MatmulCoop::new(
                self.operands(tiled, constants),
                fusion.gate_activation(),
                matrices,
                tile,
                splits,
            )
            .into(),
        }
    }

    /// Pushes the dispatch that runs the epilogue of `tiled` and stores its outputs.
    fn push_with_outputs(&mut self, dispatch: Dispatch, tiled: &TiledMatmul, constants: Constants) {
        let dispatch = self.bind_outputs(dispatch, tiled).reads("constants", self.constants(constants));
        self.dispatches.push(dispatch);
    }

    /// Pushes a split-K GEMM with a temporary for its partial sums, and then the dispatch that adds those up.
    fn push_and_reduce(&mut self, gemm: Dispatch, tiled: &TiledMatmul, tiling: CoopTiling) {
        const THREADS: u32 = 128;
        let grid = gemm.grid;
        let sums = grid.iter().product::<u32>() * tiling.tokens() * tiling.rows();
        // Temporaries of the same width share buffers, so a fixed width lets GEMMs of every shape use one.
        let partial_sums = self.temporary(4, sums / 4);
        self.dispatches.push(gemm.writes("partial_sums", partial_sums));

        let mut constants = Constants::default();
        let kernel = MatmulReduce {
            operands: self.operands(tiled, &mut constants),
            gate: tiled.fusion.gate_activation(),
            grid,
            tile_tokens: tiling.tokens(),
            tile_rows: tiling.rows(),
            threads: THREADS,
        };
        let workgroups = (grid[1] * tiled.outputs()).div_ceil(4 * THREADS);
        let reduce = Dispatch::new(kernel, [workgroups, tiled.shape.tokens, 1])
            .labelled(format!("matmul_reduce {} in {} splits", tiled.shape.outputs, tiling.splits))
            .reads("partial_sums", partial_sums);
        self.push_with_outputs(reduce, tiled, constants);
    }
}
