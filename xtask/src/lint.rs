//! `cargo xtask lint`.

use anyhow::Result;

use crate::process::{self, cargo};
use crate::{python, stages, web};

#[derive(Debug)]
enum Stage {
    Rustfmt,
    Clippy,
    Web,
    Python,
}

pub fn run() -> Result<()> {
    let clippy = ["clippy", "--workspace", "--all-targets", "--", "-D", "warnings"];
    stages::run(&[Stage::Rustfmt, Stage::Clippy, Stage::Web, Stage::Python], |stage| match stage {
        Stage::Rustfmt => process::run(cargo().args(["fmt", "--all", "--check"])),
        Stage::Clippy => process::run(cargo().args(clippy)),
        Stage::Web => web::lint(),
        Stage::Python => python::lint(),
    })
}
