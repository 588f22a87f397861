//! `weftline readout`: prints the logits and hidden states of one forward pass.

use anyhow::Result;
use serde::Serialize;
use weftline::{CacheType, Precision};

use crate::load::{LoadFlags, ModelName};
use crate::output;

/// Print logits and final-norm hidden states at chosen positions, as JSON
#[derive(clap::Args)]
#[command(after_help = "\
Prints {\"logits\": [[..]], \"hidden\": [[..]]}, a row for each position in the order given.

Examples:
  weftline readout model.gguf --ids 5,9,2 --at 0,2
  weftline readout model.gguf --ids 5,9,2 --backend reference")]
pub struct Readout {
    #[command(flatten)]
    model: ModelName,
    /// The token ids; no BOS is added
    #[arg(long, value_name = "ID,...", value_delimiter = ',', required = true)]
    ids: Vec<u32>,
    /// The positions to read, counted from 0 [default: the last]
    #[arg(long, value_name = "POSITION,...", value_delimiter = ',')]
    at: Vec<u32>,
    /// Accepted for uniformity: the output is always JSON
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

#[derive(Serialize)]
struct Rows<'a> {
    logits: &'a [Vec<f32>],
    hidden: &'a [Vec<f32>],
}

impl Readout {
    pub fn run(self) -> Result<()> {
        // Nothing continues from this one pass, so a lower-precision KV cache would save nothing.
        let mut options = self.load.options()?;
        options.precision.get_or_insert(Precision::Exact);
        options.cache_type.get_or_insert(CacheType::F32);
        let model = self.model.open(self.model.builder_with(options))?;
        let positions = if self.at.is_empty() { vec![self.ids.len() as u32 - 1] } else { self.at };
        let readout = model.readout(&self.ids, &positions)?;
        output::json(&Rows { logits: &readout.logits, hidden: &readout.hidden })
    }
}
