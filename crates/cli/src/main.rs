//! The `weftline` command.

mod commands;
mod input;
mod load;
mod output;
mod progress;
mod sampling;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

const EXAMPLES: &str = "\
MODEL is a GGUF file, a Hugging Face folder, a URL, or [hf.co/]owner/repo[:QUANT].

Examples:
  weftline run HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"
  weftline run model.gguf
  weftline inspect owner/repo:Q8_0";

/// Run language models on your own GPU or CPU
#[derive(Parser)]
#[command(name = "weftline", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return usage(&error),
    };
    match arguments.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::ClosedPipe>() => ExitCode::SUCCESS,
        Err(error) => {
            output::error(format_args!("{error:#}"));
            ExitCode::from(if error.is::<commands::Usage>() { 2 } else { 1 })
        }
    }
}

/// Shows help as it is, and a mistake as one line.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n").map(str::trim);
    let cause = paragraphs.take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    output::error(format_args!("{}; see --help", cause.collect::<Vec<_>>().join("; ")));
    ExitCode::from(2)
}
