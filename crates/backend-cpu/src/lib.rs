#![doc = include_str!("../README.md")]

mod cpu;
mod host;
mod reference;

pub use cpu::{Cpu, CpuOptions, Isa};
pub use reference::Reference;
