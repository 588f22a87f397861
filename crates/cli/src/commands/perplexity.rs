//! `weftline perplexity`: measures a model's perplexity on a text.

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use weftline::{Prompt, ReadoutRequest};

use super::Usage;
use crate::load::{LoadFlags, ModelName};
use crate::progress::Bar;
use crate::{input, output};

/// The length of a chunk without `-c`, as in llama.cpp.
const DEFAULT_CHUNK_TOKENS: u32 = 512;

/// Measure a model's perplexity on a text, as llama.cpp does
#[derive(clap::Args)]
#[command(after_help = "\
The text is cut into whole chunks of -c tokens (512 by default), each evaluated with an empty KV cache, and
the second half of each is scored.

Examples:
  weftline perplexity model.gguf wiki.test.raw
  weftline perplexity model.gguf book.txt -c 512 --chunks 6 --decode --json
  weftline perplexity model.gguf book.txt -c 5120 --endless --keep 512")]
pub struct Perplexity {
    #[command(flatten)]
    model: ModelName,
    /// The text; - is standard input
    file: PathBuf,
    /// Score only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<NonZero<usize>>,
    /// With --endless, the context that is kept while each chunk is read
    #[arg(long, value_name = "N", requires = "endless", required_if_eq("endless", "true"))]
    keep: Option<NonZero<u32>>,
    /// Evaluate one token per step, through the decode kernels
    #[arg(long)]
    decode: bool,
    /// Print {"perplexity", "chunks", "tokens"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

impl Perplexity {
    pub fn run(self) -> Result<()> {
        let length = self.load.given.context.unwrap_or(DEFAULT_CHUNK_TOKENS);
        if length < 3 {
            bail!(Usage(format!("a chunk of {length} tokens has none to score; use -c 3 or more")));
        }
        let text = input::file_text(&self.file)?;
        let context = self.keep.map_or(length, NonZero::get);
        let model = self.model.open(self.model.builder_with(self.load.options()?).context(context))?;
        let tokenizer = model.tokenizer();
        let ids = tokenizer.with_bos(tokenizer.encode(text.strip_suffix('\n').unwrap_or(&text)));

        let whole = ids.len() / length as usize;
        let name = self.file.display();
        ensure!(
            whole > 0,
            "{name} has {} tokens, fewer than one chunk of {length}; lower -c or use a longer text",
            ids.len()
        );
        let chunks = self.chunks.map_or(whole, NonZero::get).min(whole);
        if self.chunks.is_some_and(|wanted| wanted.get() > whole) {
            output::note(format_args!("{name} has only {whole} whole chunks"));
        }

        let mut bar = Bar::default();
        let mut loss = 0.0;
        let mut tokens = 0;
        for (index, chunk) in ids.chunks_exact(length as usize).take(chunks).enumerate() {
            bar.count("scoring chunks", index, chunks);
            let mut chunk = chunk.to_vec();
            // As in llama.cpp, BOS replaces the first token of every chunk.
            if tokenizer.adds_bos()
                && let Some(bos) = tokenizer.bos()
            {
                chunk[0] = bos;
            }
            let request = ReadoutRequest::scores(Prompt::new(chunk).cached(false), length / 2..length - 1);
            let scores = model.readout_async(request.token_by_token(self.decode))?.wait()?.scores;
            loss -= scores.iter().copied().map(f64::from).sum::<f64>();
            tokens += scores.len();
        }
        bar.clear();

        let perplexity = (loss / tokens as f64).exp();
        if self.json {
            return output::json(&json!({"perplexity": perplexity, "chunks": chunks, "tokens": tokens}));
        }
        output::line(format_args!("perplexity {perplexity:.4} over {tokens} tokens in {chunks} chunks"))
    }
}
