//! `cargo xtask lint`.

use anyhow::Result;

use crate::process::{self, cargo};
use crate::{python, stages, web};

pub fn run() -> Result<()> {
    let clippy = ["clippy", "--workspace", "--all-targets", "--", "-D", "warnings"];
    stages::run([
        ("rustfmt", &(|| process::run(cargo().args(["fmt", "--all", "--check"]))) as stages::Work),
        ("clippy", &|| process::run(cargo().args(clippy))),
        ("web", &web::lint),
        ("python", &python::lint),
    ])
}
