//! Runs the parity suite on the CPU's NEON kernels, under an Arm emulator.

use std::env::consts::{ARCH, OS};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::{process, toolchain};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";
const DEBIAN_PACKAGES: [&str; 3] = ["qemu-user", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"];
const ADVICE: &str = "the NEON tests need QEMU and a C compiler for Arm; `--only` leaves them out:
  Debian, Ubuntu: sudo apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  Arch:           sudo pacman -S qemu-user aarch64-linux-gnu-gcc";

pub fn test(full: bool) -> Result<()> {
    if ARCH == "aarch64" {
        eprintln!("NEON needs no emulator: the Rust tests run it on this processor.");
        return Ok(());
    }
    if (ARCH, OS) != ("x86_64", "linux") {
        eprintln!(
            "NEON is not tested: its emulator is set up only for x86-64 Linux, and this is {ARCH} {OS}."
        );
        return Ok(());
    }
    let root = system_root().or_else(|cause| {
        process::apt_install(&DEBIAN_PACKAGES)
            .and_then(|()| system_root())
            .or_else(|later| bail!("{cause:#}; {later:#}\n{ADVICE}"))
    })?;
    let mut cargo = toolchain::cargo_for(TARGET)?;
    cargo.args(["test", "--package", "weftline-parity", "--target", TARGET]);
    cargo.args(["--test", "parity", "cpu::"]);
    // This is the oldest common core with the dot product instructions, so any newer instruction would crash the
    // test.
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", format!("{EMULATOR} -cpu neoverse-n1"));
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
    cargo.env("QEMU_LD_PREFIX", root).env("WEFTLINE_TEST_EMULATED", "neon");
    process::run(cargo.envs(process::full(full)))
}

/// The sysroot whose `lib` folder has Arm's C library. Fails unless the library, the emulator and the linker are
/// installed.
fn system_root() -> Result<String> {
    ensure!(process::is_installed(EMULATOR), "`{EMULATOR}` is missing");
    // This file comes with the library's headers, which a linker alone may lack.
    let found = process::output(Command::new(LINKER).arg("-print-file-name=Scrt1.o"))?;
    let file = Path::new(found.trim()).canonicalize().context("Arm's C library is missing")?;
    let root = file.ancestors().find(|folder| folder.join("lib/ld-linux-aarch64.so.1").exists());
    Ok(root.context("Arm's dynamic loader is missing")?.display().to_string())
}
