//! Times candle's quantized Llama on the CPU, with the flags of `llama-bench`. Like `llama-bench`, it does not
//! sample.
//!
//! candle takes its number of threads from `RAYON_NUM_THREADS` and `CANDLE_NUM_THREADS`.

use std::fs::File;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;
use clap::Parser;
use serde_json::json;

#[derive(Parser)]
struct Options {
    /// A GGUF file of the `llama` architecture
    #[arg(short)]
    model: PathBuf,
    /// Prompt tokens; 0 skips prefill
    #[arg(short)]
    prompt: u32,
    /// Tokens to decode; 0 skips it
    #[arg(short = 'n')]
    generate: u32,
    /// Timed runs, which follow one warm-up
    #[arg(short)]
    repetitions: u32,
}

fn main() -> Result<()> {
    let Options { model, prompt, generate, repetitions } = Options::parse();
    let mut file = File::open(&model).with_context(|| format!("could not open {}", model.display()))?;
    let content = Content::read(&mut file)?;
    let table = content.tensor_infos.get("token_embd.weight").context("the file has no embeddings")?;
    let vocabulary = table.shape.dims2()?.0 as u32;
    let mut model = ModelWeights::from_gguf(content, &mut file, &Device::Cpu)?;

    // Measures tokens per second, starting from an empty KV cache, with `batch` tokens in each forward pass.
    let mut speed = |tokens: u32, batch: u32| -> Result<f64> {
        let began = Instant::now();
        for position in (0..tokens).step_by(batch as usize) {
            let ids = (position..position + batch).map(|id| id % vocabulary);
            model.forward(&Tensor::from_iter(ids, &Device::Cpu)?.unsqueeze(0)?, position as usize)?;
        }
        Ok(f64::from(tokens) / began.elapsed().as_secs_f64())
    };
    let mut samples = |tokens: u32, batch: u32| -> Result<Vec<f64>> {
        if tokens == 0 {
            return Ok(Vec::new());
        }
        speed(batch, batch)?;
        (0..repetitions).map(|_| speed(tokens, batch)).collect()
    };
    println!("{}", json!({"prefill": samples(prompt, prompt)?, "decode": samples(generate, 1)?}));
    Ok(())
}
