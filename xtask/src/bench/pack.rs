//! An archive that runs the benchmarks on a host with no network, Rust or checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process;

const NAME: &str = "weftline-bench";
const LOADER: &str = "libvulkan.so.1";

pub fn write(weftline: &Path, folder: &Path) -> Result<()> {
    let stage = tempfile::tempdir()?;
    let content = stage.path().join(NAME);
    fs::create_dir(&content)?;
    for (program, name) in [(weftline, "weftline"), (&std::env::current_exe()?, "xtask")] {
        process::output(Command::new("strip").arg(program).arg("-o").arg(content.join(name)))?;
    }
    fs::write(content.join("run"), include_str!("run.sh"))?;
    process::output(Command::new("chmod").arg("+x").arg(content.join("run")))?;
    if let Some(loader) = vulkan_loader() {
        fs::create_dir(content.join("loader"))?;
        fs::copy(loader, content.join("loader").join(LOADER))?;
    }

    fs::create_dir_all(folder).with_context(|| format!("could not create {}", folder.display()))?;
    let archive = folder.join(format!("{NAME}.tar.gz"));
    process::output(Command::new("tar").arg("-czf").arg(&archive).arg("-C").arg(stage.path()).arg(NAME))?;
    println!("{}", archive.display());
    let megabytes = archive.metadata()?.len() as f64 / 1e6;
    eprintln!("{megabytes:.1} MB; on the other host: tar xf {NAME}.tar.gz && {NAME}/run [OPTIONS]");
    Ok(())
}

/// This system's Vulkan loader, from the dynamic linker's list of `NAME (ABI) => PATH`.
fn vulkan_loader() -> Option<PathBuf> {
    let libraries = process::output(Command::new("/sbin/ldconfig").arg("-p")).ok()?;
    let line = libraries.lines().find(|line| line.split_whitespace().next() == Some(LOADER))?;
    Some(line.split_once("=> ")?.1.into())
}
