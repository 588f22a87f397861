use weftline_backend_cpu::{Cpu, CpuOptions, Isa};

use crate::{family, hold, suite};

/// The instruction sets take different rounds, and different numbers of threads.
fn every_isa(name: &str) {
    for (index, isa) in Isa::available().into_iter().enumerate() {
        println!("{isa:?}");
        let options = CpuOptions::default().isa(isa).threads([2, 1, 3][index % 3]).guard_bytes(true);
        hold(&Cpu::new(options).unwrap(), &suite(4 * index as u32, 4), &family(name));
    }
}

test_each_family!(every_isa);
