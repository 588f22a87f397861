//! Downloads a model and lists the cache: `cargo run -p weftline-hub --example pull -- owner/repo[:QUANT]`.

use std::ops::ControlFlow;
use std::process::ExitCode;

use weftline_hub::{Error, Hub, Reference};

fn pull(model: &str) -> Result<(), Error> {
    let hub = Hub::from_env();
    let mut shown = None;
    let path = hub.resolve(&Reference::parse(model)?, |progress| {
        let percent = progress.done * 100 / progress.total.max(1);
        if shown.replace((percent, progress.waiting)) != Some((percent, progress.waiting)) {
            let doing = if progress.waiting { "waiting for" } else { "fetching" };
            eprint!("\r{percent:3}% {doing} {:40}", progress.file);
        }
        ControlFlow::Continue(())
    })?;
    eprintln!();
    for model in hub.list()? {
        eprintln!("cached: {} ({} bytes)", model.name, model.size);
    }
    println!("{}", path.display());
    Ok(())
}

fn main() -> ExitCode {
    let model = std::env::args().nth(1).unwrap_or_else(|| "HuggingFaceTB/SmolLM2-135M-Instruct".into());
    pull(&model)
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
