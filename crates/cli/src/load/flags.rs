use std::num::NonZero;

use clap::ValueEnum;
use serde_json::{Value, json};
use weftline::{BackendKind, Builder, CacheType, Format, GpuFeatures, Precision};

use crate::commands::Usage;

/// How a model is held and run.
#[derive(clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadFlags {
    /// Where the model runs
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    backend: Backend,
    /// Which GPU, as `weftline devices` lists them
    #[arg(long, value_name = "NAME_OR_INDEX")]
    device: Option<String>,
    /// CPU threads [default: one for each core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// How much of the GPU may be used
    #[arg(long, value_enum, value_name = "SET", default_value_t = Features::Native)]
    gpu_features: Features,
    /// Context limit in tokens [default: the model's, cut to what memory allows]
    #[arg(short, long, value_name = "N")]
    pub ctx_size: Option<NonZero<u32>>,
    /// Run past the context in constant memory, keeping its first tokens and the latest [default -c: at most 8192]
    #[arg(long)]
    pub endless: bool,
    /// Key/value cache encoding [default: f16, or f32 on reference and for readout]
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    cache_type: Option<Cache>,
    /// Quantize float weights while loading
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    quant: Option<Quant>,
    /// Whether activations may be rounded to int8 or f16 [default: fast, or exact for readout, ask, scan, embed and fit]
    #[arg(long, value_enum)]
    precision: Option<Rounding>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    /// A hardware GPU that the model fits, else the CPU
    Auto,
    /// A GPU, even one in software; never falls back
    Gpu,
    /// The CPU
    Cpu,
    /// Plain, slow code that the others are tested against
    Reference,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Features {
    /// All that it has
    Native,
    /// Only what a browser offers
    Browser,
    /// WebGPU's default limits, and no optional feature
    Minimal,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cache {
    F32,
    F16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
    Tiered,
    Basis,
}

impl From<Cache> for CacheType {
    fn from(cache: Cache) -> Self {
        match cache {
            Cache::F32 => Self::F32,
            Cache::F16 => Self::F16,
            Cache::Q8_0 => Self::Q8_0,
            Cache::Q4_0 => Self::Q4_0,
            Cache::Tiered => Self::Tiered,
            Cache::Basis => Self::Basis,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Quant {
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

#[derive(Clone, Copy, ValueEnum)]
enum Rounding {
    Fast,
    Exact,
}

impl LoadFlags {
    /// The flags that change a model's answers by more than another device would.
    pub fn numerics(&self) -> Value {
        let cache = self.cache_type.and_then(|cache| Some(cache.to_possible_value()?.get_name().to_owned()));
        json!([cache, self.ctx_size, self.endless, matches!(self.precision, Some(Rounding::Fast))])
    }

    /// Writes the flags that were given over the options of `builder`.
    pub fn apply(&self, builder: Builder) -> Result<Builder, Usage> {
        let backend = match self.backend {
            Backend::Cpu | Backend::Reference if self.device.is_some() => {
                return Err(Usage("--device picks a GPU; leave it out, or use --backend gpu".into()));
            }
            Backend::Auto => BackendKind::Auto,
            Backend::Gpu => BackendKind::Gpu,
            Backend::Cpu => BackendKind::Cpu,
            Backend::Reference => BackendKind::Reference,
        };
        let mut builder = builder.backend(backend).gpu_features(match self.gpu_features {
            Features::Native => GpuFeatures::Native,
            Features::Browser => GpuFeatures::Browser,
            Features::Minimal => GpuFeatures::Minimal,
        });
        if let Some(adapter) = &self.device {
            builder = builder.adapter(adapter);
        }
        if let Some(count) = self.threads {
            builder = builder.threads(count.get());
        }
        if let Some(tokens) = self.ctx_size {
            builder = builder.context(tokens.get());
        }
        builder = self
            .cache_type
            .map(CacheType::from)
            .into_iter()
            .fold(builder.endless(self.endless), Builder::cache_type);
        builder = match self.quant {
            Some(Quant::Q8_0) => builder.quantize(Format::Q8_0),
            Some(Quant::Q4_0) => builder.quantize(Format::Q4_0),
            None => builder,
        };
        Ok(match self.precision {
            Some(Rounding::Fast) => builder.precision(Precision::Fast),
            Some(Rounding::Exact) => builder.precision(Precision::Exact),
            None => builder,
        })
    }
}
