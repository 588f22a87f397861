//! `cargo xtask test`.

use anyhow::Result;

use crate::{process, python, vulkan, web};

#[derive(clap::Args)]
pub struct Options {
    /// Also run the slow checks, and more cases of the parity suite
    #[arg(long)]
    full: bool,
    /// More arguments for `cargo test`, such as part of a test's name
    #[arg(last = true)]
    cargo_arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    // Metal and DirectX 12 come with their systems, the latter with a software device.
    if cfg!(target_os = "linux") {
        eprintln!("Vulkan devices: {}", vulkan::ensure_device()?.join(", "));
    }
    let mut cargo = process::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]).args(&options.cargo_arguments);
    if options.full {
        cargo.env("WEFTLINE_TEST_FULL", "1");
    }
    let rust = process::run(&mut cargo);
    // Arguments pick among the Rust tests.
    if !options.cargo_arguments.is_empty() {
        return rust;
    }
    rust.and(python::test(options.full)).and(web::test(options.full))
}
