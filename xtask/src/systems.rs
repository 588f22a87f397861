//! Whether everything compiles for Windows and macOS, as far as that can be seen without their linkers.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{process, toolchain};

const TARGETS: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

pub fn check() -> Result<()> {
    let library = ring_library()?;
    TARGETS.into_iter().try_for_each(|target| {
        let mut cargo = toolchain::cargo_for(target)?;
        // criterion has C in it, and so has ring, whose build script this setting replaces.
        cargo.args(["clippy", "--workspace", "--exclude", "weftline-benches", "--all-targets"]);
        cargo.args(["--config", &format!("target.{target}.{library}.rustc-cfg=[]")]);
        process::run(cargo.args(["--target", target, "--", "-D", "warnings"]))
    })
}

/// The name of ring's native library, which holds its version.
fn ring_library() -> Result<String> {
    let metadata = process::output(process::cargo().args(["metadata", "--format-version", "1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let ring = metadata["packages"].as_array().into_iter().flatten().find(|found| found["name"] == "ring");
    Ok(ring.and_then(|ring| ring["links"].as_str()).context("ring is no longer a dependency")?.into())
}
