//! Chooses the tiling of one dispatch of a matmul kernel, and derives the dispatch's grid, label and costs from it.

use weftline_shaders::kernels::GemmTile;
use weftline_shaders::parts::{ActivationLayout, FusedLora};

use super::coop_gemm::CoopTiling;
use super::expert_sum::FusedExpertSum;
use super::gemv::GemvTiling;
use super::segments::{DispatchWeights, WeightSegment};
use super::shape::MatmulShape;
use super::{Epilogue, MatmulFusion, gemm};
use crate::capabilities::Capabilities;
use crate::lower::Lowering;
use crate::rules::Kernel;
use crate::weights::CHUNK;

/// A matmul kernel, and how it divides its work.
#[derive(Clone, Copy)]
pub enum MatmulTiling {
    Gemv(GemvTiling),
    ExpertSum(FusedExpertSum),
    Gemm(GemmTile),
    CoopGemm(CoopTiling),
}

impl MatmulTiling {
    fn new(device: &Capabilities, fusion: &MatmulFusion, shape: &MatmulShape) -> Self {
        let kernel = fusion.rule.kernel;
        if let Some(sum) = fusion.expert_sum {
            Self::ExpertSum(sum)
        } else if kernel.is_matvec() {
            Self::Gemv(GemvTiling::new(device, kernel, shape))
        } else if kernel == Kernel::MatMulCoop
            && let Some(cooperative) = device.cooperative
        {
            Self::CoopGemm(CoopTiling::new(device, cooperative, shape))
        } else {
            Self::Gemm(gemm::choose_tile(device, kernel.encoding(), shape))
        }
    }

    /// Whether the kernel quantizes its own input, instead of reading what `quantize_activations` wrote.
    pub fn fuses_input(self) -> bool {
        matches!(self, Self::Gemv(GemvTiling { fuses_input: true, .. }) | Self::ExpertSum(_))
    }
}

/// One dispatch of a fusion, before its parameters and buffers are worked out.
pub struct TiledMatmul<'a> {
    pub fusion: &'a MatmulFusion,
    pub weights: DispatchWeights,
    pub shape: MatmulShape,
    pub tiling: MatmulTiling,
    pub activations: ActivationLayout,
    pub lora: Option<FusedLora>,
}

impl TiledMatmul<'_> {
    /// The tokens of a workgroup's tile.
    pub fn tokens(&self) -> u32 {
        match self.tiling {
            MatmulTiling::Gemv(tiling) => tiling.tokens,
            MatmulTiling::ExpertSum(_) => 1,
            MatmulTiling::Gemm(tile) => tile.tokens(),
            MatmulTiling::CoopGemm(tiling) => tiling.tokens(),
        }
    }

    /// The outputs of a workgroup's tile.
    pub fn outputs(&self) -> u32 {
        match self.tiling {
            MatmulTiling::Gemv(tiling) => tiling.outputs(),
            MatmulTiling::ExpertSum(sum) => sum.outputs(),
            MatmulTiling::Gemm(tile) => tile.outputs(),
            MatmulTiling::CoopGemm(tiling) => tiling.outputs(&self.shape),
        }
    }

    /// The tokens come first in the grid, so that workgroups that run together share weights, the larger input.
    pub fn grid(&self) -> [u32; 3] {
        let output_tiles: u32 = self.weights.segments.iter().map(|segment| self.workgroups(segment)).sum();
        let token_tiles = match self.tiling {
            MatmulTiling::ExpertSum(_) => self.shape.tokens,
            _ => self.shape.token_tiles(self.tokens()),
        };
        let splits = if let MatmulTiling::CoopGemm(tiling) = self.tiling { tiling.splits } else { 1 };
        [token_tiles, output_tiles, splits]
    }

    /// The workgroups along the outputs of `segment`.
    pub fn workgroups(&self, segment: &WeightSegment) -> u32 {
        segment.outputs.div_ceil(self.outputs())
    }

    /// The bytes of the weights that one token needs.
    pub fn weight_bytes(&self) -> u64 {
        let mut bytes = 0;
        for segment in &self.weights.segments {
            let rows = segment.outputs * self.shape.matrices * self.shape.top_k();
            bytes += u64::from(rows) * u64::from(segment.layout().row_bytes());
        }
        bytes
    }

    pub fn flops(&self, columns: u32) -> u64 {
        let shape = &self.shape;
        2 * u64::from(shape.tokens * shape.top_k())
            * u64::from(columns)
            * u64::from(shape.outputs * shape.matrices)
    }

    /// A label such as `matvec_int8 2048x12288 Q8_0 norm+ +gate`.
    pub fn label(&self, columns: u32) -> String {
        let rule = self.fusion.rule.name;
        let weight_rows = self.shape.outputs * self.shape.matrices;
        let formats: Vec<_> =
            self.weights.segments.iter().map(|segment| segment.layout().format.to_string()).collect();
        let experts = match self.shape.routing {
            Some(routing) => format!(" of {} experts", routing.top_k),
            None => String::new(),
        };
        let prologue = self.fusion.input.label();
        let epilogue = match self.fusion.epilogue {
            None => "",
            Some(Epilogue::Residual(_)) => " +add",
            Some(Epilogue::Gate { biases: None, .. }) => " +gate",
            Some(Epilogue::Gate { biases: Some(_), .. }) => " +bias +gate",
        };
        let router = if self.fusion.has_router { " route+" } else { "" };
        let sum = match self.fusion.expert_sum {
            None => "",
            Some(FusedExpertSum { biases: None, .. }) => " +sum",
            Some(FusedExpertSum { biases: Some(_), .. }) => " +bias +sum",
        };
        let lora = if self.lora.is_some() { " +lora" } else { "" };
        let formats = formats.join("/");
        format!("{rule} {columns}x{weight_rows} {formats}{experts}{router}{prologue}{lora}{sum}{epilogue}")
    }
}

impl Lowering<'_> {
    pub(super) fn tile_matmul<'a>(
        &self,
        fusion: &'a MatmulFusion,
        weights: DispatchWeights,
    ) -> TiledMatmul<'a> {
        let lora = self.fused_lora(fusion, &weights);
        let shape = MatmulShape {
            tokens: self.tokens(fusion.input.x()),
            chunks: self.columns(fusion).div_ceil(CHUNK),
            outputs: weights.segments.iter().map(|segment| segment.outputs).sum(),
            matrices: if fusion.gate().is_some() { 2 } else { 1 },
            bits: weights.segments.iter().map(|segment| segment.layout().bits()).max().unwrap_or(8),
            routing: fusion.routing,
            has_first_norm: fusion.input.has_first_norm(),
            lora_ranks: lora.as_ref().map_or(0, |lora| lora.ranks),
            router: fusion.routing.filter(|_| fusion.has_router).map(|routing| self.router(routing.route)),
        };
        let tiling = MatmulTiling::new(&self.target.device, fusion, &shape);
        let activations = match tiling {
            MatmulTiling::CoopGemm(coop) => {
                ActivationLayout::in_fragments(coop.fragment_order(), shape.chunks)
            }
            _ => ActivationLayout::new(fusion.rule.kernel.encoding(), shape.chunks),
        };
        TiledMatmul { fusion, weights, shape, tiling, activations, lora }
    }
}
