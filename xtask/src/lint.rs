//! `cargo xtask lint`.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::process::{self, cargo};

pub const WASM: &str = "wasm32-unknown-unknown";

/// Runs every check, so that one run shows every fault.
pub fn run() -> Result<()> {
    let results = [
        process::run(cargo().args(["fmt", "--all", "--check"])),
        process::run(cargo().args(["clippy", "--workspace", "--all-targets", "--", "-D", "warnings"])),
        crate::web::lint(),
        crate::python::lint(),
    ];
    let failures: Vec<_> =
        results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n       "));
    Ok(())
}

/// A cargo that can build for the browser: this one, with rustup's help if need be, or else conda-forge's.
pub fn wasm_cargo() -> Result<Command> {
    let has_target = || {
        let folder =
            process::output(Command::new("rustc").args(["--print", "target-libdir", "--target", WASM]));
        folder.is_ok_and(|folder| Path::new(folder.trim()).is_dir())
    };
    let add_target = || process::run(Command::new("rustup").args(["target", "add", WASM])).is_ok();
    if has_target() || (add_target() && has_target()) {
        return Ok(cargo());
    }
    let toolchain = process::target_dir().join("conda-rust");
    if !toolchain.join("lib/rustlib").join(WASM).is_dir() {
        if !process::is_installed("micromamba") {
            bail!(
                "Rust's {WASM} target is missing; run `rustup target add {WASM}`, install your \
                 distribution's package of it, or install micromamba so that it can come from conda-forge"
            );
        }
        let version = env!("CARGO_PKG_RUST_VERSION");
        let mut create = Command::new("micromamba");
        create.args(["create", "-y", "-q", "-c", "conda-forge", "-p"]).arg(&toolchain);
        process::run(create.args([format!("rust={version}"), format!("rust-std-{WASM}={version}")]))?;
    }
    let mut cargo = process::cargo_at(toolchain.join("bin/cargo"));
    // Its own build folder, or the two compilers would keep replacing each other's build scripts.
    cargo.env("RUSTC", toolchain.join("bin/rustc"));
    cargo.env("CARGO_TARGET_DIR", process::target_dir().join("conda-wasm"));
    Ok(cargo)
}
