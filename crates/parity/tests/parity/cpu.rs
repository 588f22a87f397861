use weftline_backend_cpu::{Cpu, CpuOptions, Isa};

use crate::{family, full, run_cases, suite};

fn cpu(isa: Isa, threads: usize) -> Cpu {
    println!("{isa}");
    Cpu::new(CpuOptions::default().isa(isa).threads(threads).guard_bytes(true)).unwrap()
}

/// Runs a family on every instruction set, each with different rounds and a different number of threads.
fn every_isa(name: &str) {
    if let Ok(isa) = std::env::var("WEFTLINE_TEST_EMULATED") {
        return emulated(isa.parse().unwrap(), name);
    }
    let rounds = if full() { 12 } else { 4 };
    for (index, isa) in Isa::available().into_iter().enumerate() {
        run_cases(&cpu(isa, [2, 1, 3][index % 3]), &suite(4 * index as u32, rounds), &family(name));
    }
}

/// Runs a light suite on one instruction set, since an emulator is slow.
fn emulated(isa: Isa, name: &str) {
    let cases: Vec<_> = family(name).into_iter().filter(|case| !case.is_heavy()).collect();
    run_cases(&cpu(isa, 1), &suite(0, if full() { 4 } else { 1 }).light(true), &cases);
}

test_each_family!(every_isa);
