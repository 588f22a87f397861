//! `weftline tokenize`: prints the token ids of standard input.

use anyhow::Result;
use weftline::Markers;

use crate::load::ModelName;
use crate::{input, output};

/// Turn standard input, byte for byte, into token ids
#[derive(clap::Args)]
#[command(after_help = "\
No BOS is added. The weights are not needed, so a vocabulary-only GGUF works.

Examples:
  printf 'Hello, world' | weftline tokenize model.gguf
  printf '<|im_start|>user' | weftline tokenize model.gguf --special")]
pub struct Tokenize {
    #[command(flatten)]
    model: ModelName,
    /// Parse special tokens in the input, and do not treat them as text
    #[arg(long)]
    special: bool,
    /// Accepted for uniformity: the output is always JSON
    #[arg(long, hide = true)]
    json: bool,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        let tokenizer = self.model.inspect(self.model.builder())?.tokenizer()?;
        let markers = if self.special { Markers::Anywhere } else { Markers::Nowhere };
        output::json(&tokenizer.encode_with(&input::stdin_exact()?, markers).ids)
    }
}
