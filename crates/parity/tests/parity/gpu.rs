//! These fail without a device. A software driver will do.

use std::sync::{Arc, Mutex, OnceLock};

use futures_lite::future::block_on;
use weftline_backend_wgpu::{Features, Gpu, GpuOptions};
use weftline_kernels::{
    Backend, Capacity, Draw, Error, Format, Input, Op, Precision, Program, Result, Runner, Sequence, Step,
};
use weftline_parity::{Case, Suite, cases};
use weftline_sampling::{Sampler, Settings};

use crate::{family, hold, suite};

/// Only the rules for cooperative matrices multiply in f16.
fn uses_halves(rule: &str) -> bool {
    rule.ends_with("_coop")
}

/// The fewest rows for which `gpu` may choose such a rule: those that round up to a tile of 16.
fn half_from(gpu: &Gpu) -> u32 {
    if gpu.rules().into_iter().any(uses_halves) { 9 } else { u32::MAX }
}

fn options(features: Features) -> GpuOptions {
    GpuOptions::default().allow_software(true).features(features).guard_bytes(true)
}

fn open(options: GpuOptions) -> Gpu {
    block_on(Gpu::open(options)).unwrap_or_else(|error| panic!("these tests need a GPU: {error}"))
}

/// Tests share a device, and so its compiled shaders.
fn shared(cell: &OnceLock<Mutex<Gpu>>, features: Features) -> Gpu {
    cell.get_or_init(|| Mutex::new(open(options(features)))).lock().unwrap().clone()
}

fn native() -> Gpu {
    static GPU: OnceLock<Mutex<Gpu>> = OnceLock::new();
    shared(&GPU, Features::Native)
}

fn minimal() -> Gpu {
    static GPU: OnceLock<Mutex<Gpu>> = OnceLock::new();
    shared(&GPU, Features::Minimal)
}

/// Every new shape costs a shader, so each device takes one round, and not the same one.
mod native {
    fn run(name: &str) {
        let gpu = super::native();
        crate::hold(
            &gpu,
            &crate::suite(0, 1).half_products_from(super::half_from(&gpu)),
            &crate::family(name),
        );
    }

    test_each_family!(run);
}

/// Without the f16 feature, every product is held to f32.
mod minimal {
    fn run(name: &str) {
        crate::hold(&super::minimal(), &crate::suite(1, 1), &crate::family(name));
    }

    test_each_family!(run);
}

/// Whether `line` has `rule` in it, and not just as part of a longer name.
fn names(line: &str, rule: &str) -> bool {
    let is_name = |c: char| c.is_alphanumeric() || c == '_' || c == '-';
    let whole = |at: usize| !line[..at].ends_with(is_name) && !line[at + rule.len()..].starts_with(is_name);
    line.match_indices(rule).any(|(at, _)| whole(at))
}

/// The cases that `rule` can apply to: all of them in a full run, else one of each sort.
fn cases_for(rule: &str) -> Vec<Case> {
    let (all, few): (&[&str], &[&str]) = if rule.contains("attention") {
        (
            &["attention", "cache_write", "plan"],
            &["attention/deep/F16", "attention/windowed/F16", "attention/causal/F32"],
        )
    } else {
        (
            &["matmul", "expert_matmul", "fusion", "range"],
            &[
                "matmul/F16",
                "matmul/Q8_0",
                "matmul/Q4_K",
                "matmul/Q6_K",
                "fusion/feed_forward",
                "range/product",
            ],
        )
    };
    let wanted =
        |case: &Case| if crate::full() { all.contains(&case.family()) } else { few.contains(&case.name()) };
    cases().into_iter().filter(wanted).collect()
}

#[test]
fn every_rule() {
    let gpu = native();
    assert!(!gpu.rules().is_empty());
    for rule in gpu.rules() {
        println!("{rule}");
        let (gpu, cases) = (gpu.preferring(rule).unwrap(), cases_for(rule));
        // A preferred rule takes any number of rows.
        let half_from = if uses_halves(rule) { 1 } else { half_from(&gpu) };
        let ran = |suite: Suite| {
            hold(&gpu, &suite.half_products_from(half_from), &cases).iter().any(|line| names(line, rule))
        };
        // A rule that takes only some shapes may need a few rounds to meet one.
        assert!((2..8).any(|round| ran(suite(round, 1))), "`{rule}` never ran");
    }
}

#[test]
fn weights_beyond_the_binding_limit_are_sharded() {
    let sharded = open(options(Features::Native).binding_limit(320 << 10));
    let (suite, cases) = (suite(0, 1).half_products_from(half_from(&sharded)), family("tall"));
    assert_ne!(hold(&sharded, &suite, &cases), hold(&native(), &suite, &cases), "nothing was sharded");
}

/// A model that counts: token `n` is followed by `n + 1`. It gives the step that starts it and one that goes on.
fn counter(gpu: &Gpu) -> Result<(Box<dyn Runner>, [Step; 2])> {
    const SIZE: u32 = 16;
    let mut program = Program::new();
    let (table, plan) = (program.add_weight("table", Format::F32, SIZE, SIZE)?, program.add_plan());
    let x = program.push(plan, Op::Embed { table })?;
    let logits = program.push(plan, Op::Select { x })?;
    program.set_logits(plan, logits)?;
    program.push(plan, Op::Sample { logits })?;
    let capacity = Capacity { rows: 1, selected: 1, lanes: 1, repeats: 1 };
    let mut runner = gpu.compile(Arc::new(program), capacity, Precision::Fast)?;
    let values: Vec<_> = (0..SIZE * SIZE).map(|at| f32::from(at % SIZE == at / SIZE + 1)).collect();
    block_on(runner.upload(table, 0, &Format::F32.encode(&values).unwrap()))?;

    let step = |input, draw| {
        let mut sequence = Sequence::new(0, input, Vec::new());
        (sequence.select, sequence.draw) = (vec![0], Some(draw));
        Step::new(plan, vec![sequence])
    };
    let sampler = Arc::new(Sampler::new(Settings::greedy(), SIZE, &[0]).unwrap());
    let first = step(Input::Tokens { position: 0, ids: vec![0] }, Draw::Start { sampler, stop: Vec::new() });
    Ok((runner, [first, step(Input::Drawn, Draw::Continue)]))
}

#[test]
fn a_device_destroyed_at_token_three_is_an_error_and_can_be_opened_again() {
    let token = |outputs: Vec<weftline_kernels::Output>| outputs[0].drawn[0].tokens.clone();
    for _ in 0..2 {
        let gpu = open(options(Features::Native));
        let (mut runner, [first, next]) = counter(&gpu).unwrap();
        let mut submit = |step: &Step| runner.submit(std::slice::from_ref(step));
        let tokens = [&first, &next, &next].map(|step| block_on(submit(step)).map(token));
        assert_eq!(tokens, [Ok(vec![1]), Ok(vec![2]), Ok(vec![3])]);

        let pending = submit(&next);
        gpu.destroy();
        // It may have finished in time, but it must neither hang nor be wrong.
        let pending = block_on(pending).map(token);
        assert!(matches!(pending.as_deref(), Ok([4]) | Err(Error::DeviceLost(_))), "{pending:?}");
        for later in
            [block_on(submit(&next)).map(drop), block_on(submit(&first)).map(drop), counter(&gpu).map(drop)]
        {
            assert!(matches!(later, Err(Error::DeviceLost(_))), "{later:?}");
        }
    }
}
