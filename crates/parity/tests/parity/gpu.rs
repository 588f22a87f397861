//! These fail without a device. A software driver will do.
//!
//! Every new shape costs a shader, and compiling them is nearly all of the time. So a software driver takes
//! fewer cases and lighter ones; the README has the counts.

use std::collections::BTreeSet;
use std::sync::Mutex;

use futures_lite::future::block_on;
use weftline_backend_wgpu::{AdapterKind, Features, Gpu, GpuOptions};
use weftline_parity::{Case, Suite, cases};

use crate::{family, full, named, suite};

pub fn options(features: Features) -> GpuOptions {
    GpuOptions::default().allow_software(true).features(features).guard_bytes(true)
}

pub fn open(options: GpuOptions) -> Gpu {
    block_on(Gpu::open(options)).unwrap_or_else(|error| panic!("these tests need a GPU: {error}"))
}

fn is_software(gpu: &Gpu) -> bool {
    gpu.adapter().kind == AdapterKind::Software
}

/// Tests share a device, and so its compiled shaders. But a software device compiles them on its one queue, so
/// tests that run at the same time each borrow their own.
fn with_device(features: Features, test: impl FnOnce(&Gpu)) {
    static IDLE: Mutex<Vec<(Features, Gpu)>> = Mutex::new(Vec::new());
    let mut idle = IDLE.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let found = idle.iter().position(|(other, _)| *other == features);
    let gpu = found.map_or_else(|| open(options(features)), |index| idle.remove(index).1);
    if !is_software(&gpu) {
        idle.push((features, gpu.clone()));
    }
    drop(idle);
    test(&gpu);
    if is_software(&gpu) {
        IDLE.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).push((features, gpu));
    }
}

/// Runs `cases`, on up to `threads` threads if the device is a real one, and returns the kernels that ran.
fn hold(gpu: &Gpu, suite: Suite, cases: &[Case], threads: usize) -> BTreeSet<String> {
    let suite = suite.half_kernels(Gpu::multiplies_in_f16);
    let share = cases.len().div_ceil(if is_software(gpu) { 1 } else { threads }).max(1);
    std::thread::scope(|scope| {
        let spawn = |cases| {
            let gpu = gpu.clone();
            let suite = &suite;
            scope.spawn(move || crate::hold(&gpu, suite, cases))
        };
        let threads: Vec<_> = cases.chunks(share).map(spawn).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a case failed")).collect()
    })
}

/// In a short run, the families of which a software driver takes only the cases listed below.
const COSTLY: &str = "cache_write attention sinks far tiered compact fusion plan tall huge";
const COSTLY_ON_NATIVE: &str = "cache_write/Q8_0 attention/causal/F32 attention/deep/Q8_0 attention/non_causal/F16 \
    sinks/Q4_0 far/sinks/F16 tiered/Q4_0 compact/Q4_0 fusion/projections fusion/feed_forward fusion/attention \
    tall/gated huge/vocabulary";
/// In a short run, all that it takes without features.
const ON_MINIMAL: &str = "norm/heads hadamard matmul/F16 matmul/Q8_0 matmul/Q4_K matmul/Q6_K expert_matmul/Q4_0 \
    attention/windowed/F16 compact/tiered/Q4_0 basis/full delta_net fusion/residual plan/Experts sample/large \
    verify/faults huge/table";

fn listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|word| word == name)
}

/// A full run adds the other costly cases with features, and the other cheap ones without.
fn suits_software(case: &Case, features: Features) -> bool {
    let is_cheap = !listed(COSTLY, case.family());
    match features {
        Features::Native => is_cheap || full() || listed(COSTLY_ON_NATIVE, case.name()),
        _ => (is_cheap && full()) || listed(ON_MINIMAL, case.name()),
    }
}

#[test]
fn a_short_run_has_every_family() {
    let short: Vec<_> = COSTLY_ON_NATIVE.split(' ').chain(ON_MINIMAL.split(' ')).map(named).collect();
    for family in COSTLY.split(' ') {
        assert!(short.iter().any(|case| case.family() == family), "`{family}` is left out");
    }
}

/// The device with all of its features, and then with none, which takes other rounds and has no f16 products.
fn both(name: &str) {
    for (features, first) in [(Features::Native, 0), (Features::Minimal, 5)] {
        with_device(features, |gpu| {
            let mut cases = family(name);
            cases.retain(|case| !is_software(gpu) || suits_software(case, features));
            let suite = match (is_software(gpu), full()) {
                (true, _) => suite(first, 1).light(true),
                (false, false) => suite(first, 1).light(features == Features::Minimal),
                (false, true) => suite(first, 4),
            };
            println!("{features:?}");
            hold(gpu, suite, &cases, 4);
        });
    }
}

test_each_family!(both);

/// Whether `line` has `rule` in it, and not just as part of a longer name.
fn names(line: &str, rule: &str) -> bool {
    let is_name = |c: char| c.is_alphanumeric() || c == '_' || c == '-';
    let whole = |at: usize| !line[..at].ends_with(is_name) && !line[at + rule.len()..].starts_with(is_name);
    line.match_indices(rule).any(|(at, _)| whole(at))
}

/// Cases that `rule` can apply to: one of each sort, or with `many` all of them.
fn cases_for(rule: &str, many: bool, few: usize) -> Vec<Case> {
    let (families, sorts) = if rule.contains("attention") {
        (
            "attention sinks far tiered compact",
            "attention/windowed/F16 tiered/Q4_0 attention/deep/F16 sinks/Q8_0",
        )
    } else {
        (
            "matmul expert_matmul range",
            "matmul/Q4_K matmul/F16 matmul/Q8_0 matmul/Q6_K fusion/feed_forward range/product range/norm",
        )
    };
    if many {
        return cases().into_iter().filter(|case| listed(families, case.family())).collect();
    }
    sorts.split(' ').take(few).map(named).collect()
}

/// Each rule in turn is preferred for any number of rows.
#[test]
fn every_rule() {
    with_device(Features::Native, |gpu| {
        assert!(!gpu.rules().is_empty());
        let few = if is_software(gpu) { 1 + usize::from(full()) } else { usize::MAX };
        for rule in gpu.rules() {
            println!("{rule}");
            let (gpu, cases) =
                (gpu.preferring(rule).unwrap(), cases_for(rule, full() && !is_software(gpu), few));
            let ran = |round| {
                hold(&gpu, suite(round, 1).light(true), &cases, 8).iter().any(|line| names(line, rule))
            };
            // A rule that takes only some shapes may need a few rounds to meet one.
            assert!((2..8).any(ran), "`{rule}` never ran");
        }
    });
}

#[test]
fn weights_beyond_the_binding_limit_are_sharded() {
    let sharded = open(options(Features::Native).binding_limit(320 << 10));
    let light = is_software(&sharded);
    let kernels = |gpu: &Gpu, cases: &[Case]| hold(gpu, suite(0, 1).light(light), cases, 3);
    kernels(&sharded, &family("tall"));
    let tied = [named("tall/tied")];
    with_device(Features::Native, |whole| {
        assert_ne!(kernels(&sharded, &tied), kernels(whole, &tied), "nothing was sharded");
    });
}
