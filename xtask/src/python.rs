//! The Python tests and their linter, in a virtual environment under `target/`, and the Node.js clients that
//! those tests run.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{npm, process};

const TESTS: &str = "crates/server/tests/python";
const NODE_CLIENTS: &str = "crates/server/tests/node";

pub fn lint() -> Result<()> {
    install("requirements.txt")?;
    process::run(module("ruff").arg("check"))?;
    process::run(module("ruff").args(["format", "--check"]))?;

    let clients = process::root().join(NODE_CLIENTS);
    npm::install(&clients)?;
    process::run(npm::command(&clients).args(["run", "lint"]))
}

/// Runs the Python tests against the binary that `cargo test` has built.
pub fn test(full: bool) -> Result<()> {
    install("requirements.txt")?;
    let clients = process::root().join(NODE_CLIENTS);
    npm::install(&clients)?;
    let mut pytest = module("pytest");
    pytest
        .args(["-q", "-rP", "-p", "no:cacheprovider", TESTS])
        .env("WEFTLINE_BINARY", process::debug_binary());
    if full {
        install("requirements-full.txt")?;
        npm::install(&clients.join("full"))?;
    }
    process::run(pytest.envs(process::full(full)).env("PYTHONDONTWRITEBYTECODE", "1"))
}

fn environment() -> PathBuf {
    process::target_dir().join("python")
}

fn module(name: &str) -> Command {
    let mut python =
        Command::new(environment().join(if cfg!(windows) { "Scripts/python" } else { "bin/python" }));
    python.args(["-m", name]).current_dir(process::root());
    python
}

fn install(requirements: &str) -> Result<()> {
    if process::output(module("pip").arg("--version")).is_err() {
        let python = if cfg!(windows) { "python" } else { "python3" };
        process::run(Command::new(python).args(["-m", "venv"]).arg(environment()))
            .context("install Python 3.11 or later with its venv module (Debian: python3-venv)")?;
    }
    let mut pip = module("pip");
    process::run(pip.args([
        "install",
        "-q",
        "--disable-pip-version-check",
        "-r",
        &format!("{TESTS}/{requirements}"),
    ]))
}
