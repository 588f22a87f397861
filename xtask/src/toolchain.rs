//! Finds a Rust toolchain that can build for another target.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process;

pub const WASM: &str = "wasm32-unknown-unknown";

/// A cargo that can build for `target`: the current one, after `rustup target add` if necessary, or else
/// conda-forge's.
pub fn cargo_for(target: &str) -> Result<Command> {
    let has_target = || {
        let folder =
            process::output(Command::new("rustc").args(["--print", "target-libdir", "--target", target]));
        folder.is_ok_and(|folder| Path::new(folder.trim()).is_dir())
    };
    let add_target = || process::run(Command::new("rustup").args(["target", "add", target])).is_ok();
    if has_target() || (add_target() && has_target()) {
        return Ok(process::cargo());
    }
    let toolchain = process::target_dir().join("conda-rust");
    if !toolchain.join("lib/rustlib").join(target).is_dir() {
        ensure!(
            process::is_installed("micromamba"),
            "Rust's {target} target is missing; run `rustup target add {target}`, install your \
             distribution's package of it, or install micromamba so that it can come from conda-forge"
        );
        let verb = if toolchain.join("conda-meta").is_dir() { "install" } else { "create" };
        let mut conda = Command::new("micromamba");
        let version = env!("CARGO_PKG_RUST_VERSION");
        conda.args([verb, "-y", "-q", "-c", "conda-forge", "-p"]).arg(&toolchain);
        process::run(conda.args([format!("rust={version}"), format!("rust-std-{target}={version}")]))?;
    }
    let mut cargo = process::cargo_at(toolchain.join("bin/cargo"));
    // conda's compiler gets its own build folder, or the two compilers would keep replacing each other's build
    // scripts.
    cargo.env("RUSTC", toolchain.join("bin/rustc"));
    cargo.env("CARGO_TARGET_DIR", process::target_dir().join("conda-build"));
    Ok(cargo)
}
