//! The load options: one struct that [`Builder`](crate::Builder) sets, serde reads from the npm package's
//! JSON, and clap reads from the command's flags.

mod apply;
#[cfg(feature = "clap")]
mod flags;
mod json;
mod names;

use serde::Deserialize;

use self::names::NamedValue;
use crate::{BackendKind, CacheType, DraftKind, Format, GpuFeatures, Precision, Speculate};

/// The load options as plain data, for [`Builder::from_options`](crate::Builder::from_options).
// The `arg` attribute of a field gives its flag and help text, and the `serde` attribute its JSON form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(next_help_heading = "Loading"))]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where the model runs.
    #[cfg_attr(feature = "clap", arg(long, value_enum, default_value_t, help = "Where the model runs"))]
    #[serde(deserialize_with = "json::named")]
    pub backend: BackendKind,

    /// Which GPU to use, by its index or a part of its name. Indices with commas between them name several GPUs.
    #[cfg_attr(
        feature = "clap",
        arg(long = "device", value_name = "NAME_OR_INDEX"),
        arg(
            help = "Which GPU, as `weftline devices` lists them, or several to divide the layers among, as 0,1"
        )
    )]
    #[serde(skip)]
    pub adapter: Option<String>,

    /// The most layers whose weights are on a GPU. The CPU has the rest.
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "N"),
        arg(help = "At most N layers on the GPU, and the rest on the CPU [default: as many as fit]")
    )]
    #[serde(skip)]
    pub gpu_layers: Option<u32>,

    /// Whether the experts of an MoE model stay on the CPU, even if they would fit on the GPU.
    #[cfg_attr(feature = "clap", arg(long, help = "Keep the experts of an MoE model on the CPU"))]
    #[serde(skip)]
    pub cpu_moe: bool,

    /// The most bytes of each GPU's memory to use.
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "SIZE", value_parser = flags::positive_size),
        arg(help = "The most memory to use on each GPU, such as 8G [default: what is free]")
    )]
    #[serde(skip)]
    pub gpu_memory: Option<u64>,

    /// How many threads the CPU backend computes with.
    #[cfg_attr(
        feature = "clap",
        arg(short, long, value_name = "N", value_parser = flags::positive_usize),
        arg(help = "CPU threads [default: one for each performance core]")
    )]
    pub threads: Option<usize>,

    /// Which of a GPU's features and limits may be used.
    #[cfg_attr(
        feature = "clap",
        arg(long, value_enum, value_name = "SET", default_value_t),
        arg(help = "How much of the GPU may be used")
    )]
    #[serde(deserialize_with = "json::named")]
    pub gpu_features: GpuFeatures,

    /// The context length: the most tokens in a prompt and its reply together.
    #[cfg_attr(
        feature = "clap",
        arg(short, long = "ctx-size", value_name = "N", value_parser = flags::positive_u32),
        arg(help = "Context limit in tokens [default: the model's, cut to what memory allows]")
    )]
    #[serde(deserialize_with = "json::positive")]
    pub context: Option<u32>,

    /// Whether sequences may run past the context, with attention sinks (StreamingLLM).
    #[cfg_attr(
        feature = "clap",
        arg(
            long,
            help = "Run past the context in constant memory, keeping its first tokens and the latest \
                          [default -c: at most 8192]"
        )
    )]
    pub endless: bool,

    /// The encoding of the KV cache.
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "TYPE", ignore_case = true, value_parser = flags::named::<CacheType>()),
        arg(help = "KV cache type [default: f16, or f32 on reference and for readout]")
    )]
    #[serde(deserialize_with = "json::some_named")]
    pub cache_type: Option<CacheType>,

    /// The format that float weights are quantized to while loading.
    #[cfg_attr(
        feature = "clap",
        arg(long = "quant", value_name = "TYPE", ignore_case = true, value_parser = flags::named::<Format>()),
        arg(help = "Quantize float weights while loading")
    )]
    #[serde(deserialize_with = "json::some_named")]
    pub quantize: Option<Format>,

    /// The precision of all matmuls. Without one, generation is fast, and decisions and embeddings are exact.
    #[cfg_attr(
        feature = "clap",
        arg(long, value_parser = flags::named::<Precision>()),
        arg(help = "Whether activations may be rounded to int8 or f16 \
                    [default: fast, or exact for readout, ask, scan, embed, rerank and fit]")
    )]
    #[serde(deserialize_with = "json::some_named")]
    pub precision: Option<Precision>,

    /// The LoRA adapters.
    #[cfg(not(target_family = "wasm"))]
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "PATH[:SCALE]", value_parser = flags::lora()),
        arg(help = "A LoRA adapter, as a GGUF file or a PEFT folder; may be repeated [default scale: 1]")
    )]
    #[serde(skip)]
    pub lora: Vec<crate::Lora>,

    /// The file of the model's vision tower, in place of any that is found by itself.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "FILE"),
        arg(help = "The vision tower for images [default: the model's own, or the mmproj file beside it]")
    )]
    #[serde(skip)]
    pub mmproj: Option<std::path::PathBuf>,

    /// The most tokens of an image, for the models whose images have no fixed size.
    #[cfg(feature = "images")]
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "N"),
        arg(help = "Scale each image down to N tokens, which is faster; for Qwen and Gemma 4")
    )]
    pub image_max_tokens: Option<std::num::NonZero<u32>>,

    /// Whether the host has an `mmproj` file for the model, which it gives to `Model::prepare_images`.
    #[cfg(all(feature = "images", target_family = "wasm"))]
    pub has_mmproj: bool,

    /// The draft for speculative decoding. By default it is the model's own MTP head, or else prompt lookup.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(deserialize_with = "json::some_named")]
    pub draft: Option<DraftKind>,

    /// When speculative decoding is used.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(deserialize_with = "json::named")]
    pub speculate: Speculate,

    /// The most requests that run in one batch.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(deserialize_with = "json::positive")]
    pub parallel: Option<u32>,

    /// Whether a GPU's kernels are compiled in the background, before requests need them.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub precompile: bool,

    /// How many more requests may wait before new ones are refused.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub queue: Option<usize>,

    /// The most bytes that the prefix cache holds.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub cache_budget: Option<u64>,

    /// A Jinja chat template to use in place of the model's own.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub chat_template: Option<String>,

    /// Whether each GPU kernel is timed.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub time_kernels: bool,
}

impl LoadOptions {
    /// The name that flags and JSON use for [`cache_type`](Self::cache_type), if a type is set.
    pub fn cache_type_name(&self) -> Option<&'static str> {
        self.cache_type?.name()
    }
}
