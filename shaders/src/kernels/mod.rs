//! The parameters of each kernel. The template `wgsl/NAME.wgsl` sees the fields of the struct in `NAME.rs` as its
//! variables.

mod attention_coop;
mod attention_merge;
mod attention_split;
mod attention_tiled;
mod bandwidth;
mod basis;
mod begin;
mod cache_age;
mod clip_norm;
mod conv;
mod copy_blocks;
mod delta_prepare;
mod delta_scan;
mod delta_step;
mod depth_attention;
mod embed;
mod encoder_attention;
mod expert_tiles;
mod heads;
mod layer_norm;
mod log_probs;
mod lora;
mod mamba2_scan;
mod mamba2_step;
mod map;
mod matmul;
mod matmul_coop;
mod matmul_reduce;
mod matvec;
mod matvec_expert_sum;
mod norm;
mod quantize_activations;
mod receipt;
mod route;
mod sample;
mod sample_accept;
mod sample_peaks;
mod sample_start;

pub use attention_coop::*;
pub use attention_merge::*;
pub use attention_split::*;
pub use attention_tiled::*;
pub use bandwidth::*;
pub use basis::*;
pub use begin::*;
pub use cache_age::*;
pub use clip_norm::*;
pub use conv::*;
pub use copy_blocks::*;
pub use delta_prepare::*;
pub use delta_scan::*;
pub use delta_step::*;
pub use depth_attention::*;
pub use embed::*;
pub use encoder_attention::*;
pub use expert_tiles::*;
pub use heads::*;
pub use layer_norm::*;
pub use log_probs::*;
pub use lora::*;
pub use mamba2_scan::*;
pub use mamba2_step::*;
pub use map::*;
pub use matmul::*;
pub use matmul_coop::*;
pub use matmul_reduce::*;
pub use matvec::*;
pub use matvec_expert_sum::*;
pub use norm::*;
pub use quantize_activations::*;
pub use receipt::*;
pub use route::*;
pub use sample::*;
pub use sample_accept::*;
pub use sample_peaks::*;
pub use sample_start::*;
use serde::Serialize;

use crate::templates::sources;

/// Pairs each parameter struct with the name of its template.
macro_rules! kernels {
    ($($params:ident => $file:literal,)*) => {
        /// The parameters of any one kernel. Each kernel's struct converts into this with `into`.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
        #[serde(untagged)]
        pub enum KernelParams {
            $(
                #[doc = concat!("The parameters of `wgsl/", $file, ".wgsl`.")]
                $params($params),
            )*
        }

        $(
            impl From<$params> for KernelParams {
                fn from(params: $params) -> Self {
                    Self::$params(params)
                }
            }
        )*

        impl KernelParams {
            pub(crate) fn file(&self) -> &'static str {
                match self {
                    $(Self::$params(_) => $file,)*
                }
            }
        }

        /// The name of every kernel, as [`Shader::file`](crate::Shader::file) gives it.
        pub const NAMES: &[&str] = &[$($file,)*];

        pub(crate) const SOURCES: &[(&str, &str)] = sources![$($file,)*];
    };
}

kernels! {
    AttentionCoop => "attention_coop",
    AttentionMerge => "attention_merge",
    AttentionSplit => "attention_split",
    AttentionTiled => "attention_tiled",
    Bandwidth => "bandwidth",
    BasisAttention => "basis/attention",
    BasisIndex => "basis/index",
    BasisWrite => "basis/write",
    Begin => "begin",
    CacheAge => "cache_age",
    ClipNorm => "clip_norm",
    Conv => "conv",
    CopyBlocks => "copy_blocks",
    DeltaPrepare => "delta_prepare",
    DeltaScan => "delta_scan",
    DeltaStep => "delta_step",
    DepthAttention => "depth_attention",
    Embed => "embed",
    EncoderAttention => "encoder_attention",
    ExpertTiles => "expert_tiles",
    Heads => "heads",
    LayerNorm => "layer_norm",
    LogProbs => "log_probs",
    LoraClear => "lora/clear",
    LoraExpand => "lora/expand",
    LoraShrink => "lora/shrink",
    Mamba2Scan => "mamba2_scan",
    Mamba2Step => "mamba2_step",
    Map => "map",
    Matmul => "matmul",
    MatmulCoop => "matmul_coop",
    MatmulReduce => "matmul_reduce",
    Matvec => "matvec",
    MatvecExpertSum => "matvec_expert_sum",
    Norm => "norm",
    QuantizeActivations => "quantize_activations",
    Receipt => "receipt",
    Route => "route",
    Sample => "sample",
    SampleAccept => "sample_accept",
    SamplePeaks => "sample_peaks",
    SampleStart => "sample_start",
}
