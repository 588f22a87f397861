//! The arguments that name a model and say how to load it.

use std::ffi::{OsStr, OsString};
use std::num::NonZero;

use anyhow::Result;
use clap::ValueEnum;
use weftline::{BackendKind, Builder, CacheEncoding, Format, GpuFeatures, Inspection, Model, Precision};

use crate::commands::Usage;
use crate::output;
use crate::progress::Bar;

/// Which model a command is about.
#[derive(clap::Args)]
pub struct ModelName {
    /// A GGUF file, a Hugging Face folder, a URL, or [hf.co/]owner/repo[:QUANT]
    pub model: OsString,
    /// Never touch the network
    #[arg(long)]
    offline: bool,
}

impl ModelName {
    /// A builder that shows its progress.
    pub fn builder(&self) -> Builder {
        builder(self.offline)
    }

    /// Opens the model and says where it runs.
    pub fn open(&self, builder: Builder) -> Result<Model> {
        open(builder, &self.model)
    }

    /// The name as it was given, but for a file or folder only its last part.
    pub fn short_name(&self) -> String {
        let path = std::path::Path::new(&self.model);
        let last = path.file_name().filter(|_| path.exists());
        last.unwrap_or(&self.model).to_string_lossy().into_owned()
    }

    /// Reads only the model's header.
    pub fn inspect(&self, builder: Builder) -> Result<Inspection> {
        Ok(builder.inspect(&*self.model)?)
    }
}

/// A builder that shows its progress.
pub fn builder(offline: bool) -> Builder {
    let mut bar = Bar::default();
    Model::builder().offline(offline).on_progress(move |progress| bar.opening(progress))
}

/// Opens a model and says where it runs.
pub fn open(builder: Builder, name: &OsStr) -> Result<Model> {
    let model = builder.open(name)?;
    output::note(format_args!("device: {}", model.device()));
    let (context, trained) = (model.context(), model.trained_context());
    if context > trained {
        output::note(format_args!(
            "the context of {context} tokens is beyond the {trained} that the model was made for"
        ));
    }
    Ok(model)
}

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
    /// Key/value cache encoding [default: f16, or f32 on reference and for readout]
    #[arg(long, value_enum, value_name = "TYPE")]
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

#[derive(Clone, Copy, ValueEnum)]
enum Features {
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
        builder = match self.cache_type {
            Some(Cache::F32) => builder.cache_type(CacheEncoding::F32),
            Some(Cache::F16) => builder.cache_type(CacheEncoding::F16),
            None => builder,
        };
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
