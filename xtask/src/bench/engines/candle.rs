//! Times candle's quantized Llama, through the program in `benches/candle`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;
use weftline_gguf::Gguf;

use super::{Speeds, measure, median};
use crate::bench::options::Workload;

/// Returns `None` for a model that is not of the `llama` architecture.
pub fn time(program: &Path, model: &Path, work: &Workload) -> Result<Option<Speeds>> {
    if Gguf::open(model)?.metadata().require::<&str>("general.architecture")? != "llama" {
        return Ok(None);
    }
    let mut command = Command::new(program);
    command.arg("-m").arg(model);
    for (flag, value) in [("-p", work.prompt), ("-n", work.generate), ("-r", work.repetitions)] {
        command.args([flag, &value.to_string()]);
    }
    if let Some(threads) = work.threads {
        command.envs(["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"].map(|name| (name, threads.to_string())));
    }
    measure(&mut command, work, read).map(Some)
}

fn read(text: &str) -> Result<Speeds> {
    #[derive(Deserialize)]
    struct Samples {
        prefill: Vec<f64>,
        decode: Vec<f64>,
    }
    let Samples { prefill, decode } =
        serde_json::from_str(text).with_context(|| format!("candle-bench printed {text:?}"))?;
    Ok(Speeds { prefill_tps: median(prefill), decode_tps: median(decode), ..Speeds::default() })
}
