//! Writes `tracing` events to standard error, if `WEFTLINE_LOG` asks for them.

use anyhow::Result;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::commands::Usage;

const VARIABLE: &str = "WEFTLINE_LOG";

/// Starts logging. The variable holds a level such as `info`, or a list such as `warn,weftline_engine=debug`.
pub fn init() -> Result<()> {
    let setting = std::env::var_os(VARIABLE).unwrap_or_default();
    if setting.is_empty() {
        return Ok(());
    }
    let targets: Targets = setting.to_string_lossy().parse().map_err(|cause| {
        Usage(format!("{VARIABLE}: {cause}; use a level such as info, or a list such as warn,weftline=debug"))
    })?;
    let writer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(writer).with(targets).init();
    Ok(())
}
