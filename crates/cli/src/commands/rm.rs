//! `weftline rm`: deletes a model from the Hugging Face cache.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;
use weftline_hub::{Hub, Reference};

use crate::output;

/// Delete a model from the Hugging Face cache
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weftline rm owner/repo:Q8_0    that quantization only
  weftline rm owner/repo         everything from that repository")]
pub struct Rm {
    /// A name that `weftline list` shows
    model: OsString,
    /// Print {"freed_bytes"}
    #[arg(long)]
    json: bool,
}

impl Rm {
    pub fn run(self) -> Result<()> {
        let reference = Reference::parse(&self.model)?;
        let freed = Hub::from_env().remove(&reference)?;
        if self.json {
            return output::json(&json!({"freed_bytes": freed}));
        }
        output::line(format_args!("removed {reference}, freeing {}", output::size(freed)))
    }
}
