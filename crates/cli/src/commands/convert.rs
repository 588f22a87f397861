use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};
use weftline::hub::{Hub, Reference};
use weftline_engine::{Checkpoint, ModelError, Quantization};

use crate::progress::Bar;
use crate::{load, output};

/// Write a model as one GGUF file, which llama.cpp also loads
#[derive(clap::Args)]
#[command(after_help = "\
The file appears only once it is whole. Start from float weights: quantizing twice adds up the errors.

Examples:
  weftline convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --quant q8_0
  weftline convert model-f16.gguf model-q4_k_m.gguf --quant q4_k_m")]
pub struct Convert {
    /// A GGUF file, a Hugging Face folder, a URL, or [hf.co/]owner/repo[:QUANT]
    model: OsString,
    /// The file to write
    #[arg(value_name = "OUT.gguf")]
    output: PathBuf,
    /// How to store the weights
    #[arg(long, value_enum, value_name = "TYPE", default_value = "f16", ignore_case = true)]
    quant: Quant,
    /// Never touch the network
    #[arg(long)]
    offline: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Quant {
    F16,
    #[value(name = "q8_0")]
    Q8,
    #[value(name = "q4_0")]
    Q4,
    #[value(name = "q4_k_m")]
    Q4KMedium,
}

impl Convert {
    pub fn run(self) -> Result<()> {
        load::check_before_download(&self.model, self.offline)?;
        let mut bar = Bar::default();
        let hub = Hub::from_env().with_offline(self.offline);
        let source = hub.resolve(&Reference::parse(&self.model)?, |progress| bar.hub(progress))?;
        if is_part_of(&source, &self.output) {
            bail!("{} is the model itself; write to another file", self.output.display());
        }
        let quantization = match self.quant {
            Quant::F16 => Quantization::F16,
            Quant::Q8 => Quantization::Q8_0,
            Quant::Q4 => Quantization::Q4_0,
            Quant::Q4KMedium => Quantization::Q4_K_M,
        };

        // Stopping in good order removes the unfinished file.
        static INTERRUPTED: AtomicBool = AtomicBool::new(false);
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).context("cannot catch Ctrl-C")?;
        let progress = |done, total| {
            bar.bytes("converting", done, total);
            if INTERRUPTED.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        match weftline_engine::convert(&Checkpoint::open(source)?, &self.output, quantization, progress) {
            Err(ModelError::Cancelled) => bail!("interrupted, so {} was not written", self.output.display()),
            outcome => outcome?,
        }
        bar.clear();
        let bytes = self.output.metadata()?.len();
        output::note(format_args!("wrote {} ({})", self.output.display(), output::size(bytes)));
        Ok(())
    }
}

/// Whether `file` is a part of the model at `source`, or is in its folder and no earlier conversion.
fn is_part_of(source: &Path, file: &Path) -> bool {
    let Ok(file) = file.canonicalize() else { return false };
    let is_file = |path: &Path| path.canonicalize().is_ok_and(|path| path == file);
    let mut members = source.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    weftline::gguf::shard_paths(source).iter().any(|shard| is_file(shard))
        || members.any(|path| path.extension().is_none_or(|end| end != "gguf") && is_file(&path))
}
