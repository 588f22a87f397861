//! `cargo xtask test`.

use anyhow::Result;

use crate::{arm, process, python, simd128, stages, stranger, vulkan, web};

#[derive(clap::Args)]
pub struct Options {
    /// Also run the slow checks, and more cases of the parity suite
    #[arg(long)]
    full: bool,
    /// Run only these stages. `python` needs the binary that `rust` builds
    #[arg(long, value_delimiter = ',', value_parser = ["rust", "arm", "simd128", "python", "web", "stranger"])]
    only: Vec<String>,
    /// More arguments for `cargo test`, such as part of a test's name. They imply `--only rust`
    #[arg(last = true, conflicts_with = "only")]
    cargo_arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    if !options.cargo_arguments.is_empty() {
        return rust(options);
    }
    let all: [(_, stages::Work); 6] = [
        ("rust", &|| rust(options)),
        ("arm", &|| arm::test(options.full)),
        ("simd128", &|| simd128::test(options.full)),
        ("python", &|| python::test(options.full)),
        ("web", &|| web::test(options.full)),
        ("stranger", &stranger::test),
    ];
    let is_usual = |name: &str| options.only.is_empty() && (options.full || name != "stranger");
    let wanted = |name: &str| is_usual(name) || options.only.iter().any(|only| only == name);
    stages::run(all.into_iter().filter(|(name, _)| wanted(name)))
}

fn rust(options: &Options) -> Result<()> {
    // Metal and DirectX 12 come with their systems, the latter with a software device.
    if cfg!(target_os = "linux") {
        eprintln!("Vulkan devices: {}", vulkan::ensure_device()?.join(", "));
    }
    let mut cargo = process::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]).args(&options.cargo_arguments);
    if options.full {
        cargo.env("WEFTLINE_TEST_FULL", "1");
    }
    process::run(&mut cargo)
}
