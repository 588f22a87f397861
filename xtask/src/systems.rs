//! Checks that everything compiles for Windows and macOS, as far as that is possible without their linkers.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{process, toolchain};

const TARGETS: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

pub fn check() -> Result<()> {
    let ring = ring_library()?;
    for target in TARGETS {
        let mut cargo = toolchain::cargo_for(target)?;
        // There is no C compiler for these targets. The benchmarks are left out because criterion contains C.
        cargo.args(["clippy", "--workspace", "--exclude", "weftline-benches", "--all-targets"]);
        // ring and zstd-sys contain C too. This setting replaces their build scripts.
        for library in [ring.as_str(), "zstd"] {
            cargo.args(["--config", &format!("target.{target}.{library}.rustc-cfg=[]")]);
        }
        process::run(cargo.args(["--target", target, "--", "-D", "warnings"]))?;
    }
    Ok(())
}

/// The name of ring's native library, which includes ring's version.
fn ring_library() -> Result<String> {
    let metadata = process::output(process::cargo().args(["metadata", "--format-version", "1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo listed no packages")?;
    let ring =
        packages.iter().find(|package| package["name"] == "ring").context("ring is not a dependency")?;
    Ok(ring["links"].as_str().context("ring links no native library")?.into())
}
