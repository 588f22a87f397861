//! Automation for this repository: `cargo xtask --help`.

mod arm;
mod bench;
mod drivers;
mod lint;
mod npm;
mod process;
mod python;
mod shaders;
mod simd128;
mod stages;
mod stranger;
mod synth;
mod systems;
mod test;
mod toolchain;
mod validation;
mod vulkan;
mod web;
mod workflows;

use std::process::ExitCode;

use clap::Parser;

/// Tests, lints and benchmarks for Weftline.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test, after setting up a software GPU driver, Vulkan's validation layer and an Arm emulator if need be
    Test(test::Options),
    /// Check formatting, clippy (for the browser too), ruff, mypy, Biome and TypeScript
    Lint,
    /// Time Weftline, and llama.cpp beside it, and print a Markdown table
    Bench(Box<bench::Options>),
    /// Write a GGUF with a real model's shapes and random weights
    Synth(synth::Options),
    /// Build the npm package and its demo
    Web(web::Options),
    /// Make a synchronization fault, with which `test` proves that the validation layer works
    #[command(hide = true)]
    VulkanHazard,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Lint => lint::run(),
        Task::Bench(options) => bench::run(&options),
        Task::Synth(options) => synth::run(&options),
        Task::Web(options) => web::run(&options),
        Task::VulkanHazard => validation::record_hazard(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The benchmarks need a GPU and gigabytes of models, so only their arguments are checked.
    #[test]
    fn the_manuals_commands_are_accepted() {
        let docs = process::root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
        let pages = docs.chain([process::root().join("README.md")]);
        let mut count = 0;
        for page in pages.filter(|page| page.extension() == Some("md".as_ref())) {
            let text = fs::read_to_string(&page).unwrap().replace("\\\n", " ");
            for command in text.lines().filter(|line| line.starts_with("cargo xtask ")) {
                if let Err(error) = Task::try_parse_from(&shlex::split(command).unwrap()[1..]) {
                    panic!("{}: {command}\n{error}", page.display());
                }
                count += 1;
            }
        }
        assert!(count > 0);
    }
}
