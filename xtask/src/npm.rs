//! Runs npm in one of the repository's npm projects.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process;

pub fn command(project: &Path) -> Command {
    let mut npm = Command::new(if cfg!(windows) { "npm.cmd" } else { "npm" });
    npm.current_dir(project);
    npm
}

/// Installs the packages in the project's lock file, unless they are already installed.
pub fn install(project: &Path) -> Result<()> {
    let lock = fs::read(project.join("package-lock.json"))?;
    let stamp = project.join("node_modules/.installed");
    if fs::read(&stamp).is_ok_and(|installed| installed == lock) {
        return Ok(());
    }
    process::run(command(project).args(["ci", "--no-audit", "--no-fund"]))
        .context("this needs Node.js with npm, from https://nodejs.org")?;
    Ok(fs::write(stamp, lock)?)
}
