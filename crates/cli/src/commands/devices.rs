//! `weftline devices`: lists the GPU adapters.

use anyhow::Result;
use serde_json::{Value, json};
use weftline::Adapter;

use crate::output;

/// List the GPU adapters and their features
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weftline devices
  weftline run model.gguf --device 1 \"Hello\"")]
pub struct Devices {
    /// Print [{"index", "name", "api", "kind", "driver", "memory_bytes", "features"}]
    #[arg(long)]
    json: bool,
}

impl Devices {
    pub fn run(self) -> Result<()> {
        let adapters = futures_lite::future::block_on(weftline::adapters());
        if self.json {
            return output::json(&adapters.iter().map(as_json).collect::<Value>());
        }
        if adapters.is_empty() {
            output::note(
                "no GPU adapter was found, so models run on the CPU; a GPU needs a Vulkan, Metal or DirectX 12 driver",
            );
        }
        for adapter in &adapters {
            let memory = adapter.memory.map(|bytes| format!(", {}", output::size(bytes))).unwrap_or_default();
            output::line(format_args!(
                "{}: {} ({}, {}{memory})",
                adapter.index,
                adapter.name,
                adapter.api,
                kind(adapter)
            ))?;
            output::line(format_args!("   driver: {}", adapter.driver))?;
            output::line(format_args!("   features: {}", adapter.features.join(", ")))?;
        }
        Ok(())
    }
}

fn kind(adapter: &Adapter) -> String {
    format!("{:?}", adapter.kind).to_lowercase()
}

pub fn as_json(adapter: &Adapter) -> Value {
    json!({
        "index": adapter.index,
        "name": adapter.name,
        "api": adapter.api,
        "kind": kind(adapter),
        "driver": adapter.driver,
        "memory_bytes": adapter.memory,
        "features": adapter.features,
    })
}
