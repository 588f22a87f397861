//! Tests of the CPU backend's fusion, threads, memory and options. `weftline-parity` tests the results of its
//! kernels.

use futures_lite::future::block_on;
use weftline_kernels::{
    Activation, Attention, BlockCopy, CacheEncoding, Format, Op, Pool, Sequence, Step, StepInput,
};

use super::*;
use crate::Reference;
use crate::host::Buffer;

const WIDTH: u32 = 64;
const TOKENS: u32 = 300;

/// A transformer layer with patterned weights, a step that prefills `TOKENS` tokens, and a step with one more token.
fn layer(options: CpuOptions, precision: Precision) -> Result<(Box<dyn Runner>, [Step; 2])> {
    let mut program = Program::new();
    let plan = program.add_plan();
    let group = program.add_kv_cache_group(None)?;
    let cache = program.add_kv_cache(group, 2, WIDTH / 2, CacheEncoding::F16)?;
    let [table, q, k, v, o, gate, up] = ["table", "q", "k", "v", "o", "gate", "up"]
        .map(|name| program.add_weight(name, Format::Q8_0, WIDTH, WIDTH).unwrap());
    let mut push = |op| program.push(plan, op).unwrap();
    let matmul = |x, weight| Op::MatMul { x, weight, bias: None };
    let x = push(Op::Embed { table });
    let [queries, keys, values] = [q, k, v].map(|weight| push(matmul(x, weight)));
    push(Op::CacheWrite { keys, values, cache });
    let mixed = push(Op::Attention(Attention::new(queries, cache, 0.2)));
    let mixed = push(matmul(mixed, o));
    let x = push(Op::Add { a: x, b: mixed });
    let [gate, x] = [gate, up].map(|weight| push(matmul(x, weight)));
    let x = push(Op::Gate { gate, x, activation: Activation::Silu });
    let hidden = push(Op::Select { x });
    program.set_hidden(plan, hidden)?;

    let program = Arc::new(program);
    let capacity = Capacity { tokens: TOKENS, selected: 1, slots: 1, decode_steps: 1 };
    let mut runner = Cpu::new(options)?.compile(program.clone(), capacity, precision)?;
    for (id, _) in program.weights() {
        let values: Vec<_> =
            (0..WIDTH * WIDTH).map(|i| ((i * i) as f32 + id.index() as f32).sin() / 4.0).collect();
        block_on(runner.upload(id, 0, &Format::Q8_0.encode(&values).unwrap()))?;
    }
    block_on(runner.reserve(Pool::Pages(group), 10))?;
    let step = |position, count| {
        let input = StepInput::Tokens { position, ids: (0..count).map(|i| i % WIDTH).collect() };
        let mut step = Step::new(plan, vec![Sequence::new(0, input, vec![(0..10).collect()])]);
        step.sequences[0].select = vec![count - 1];
        step.read_hidden = true;
        step
    };
    Ok((runner, [step(0, TOKENS), step(TOKENS, 1)]))
}

#[test]
fn matmuls_are_fused_with_their_neighbours() {
    let (mut runner, [mut step, _]) = layer(CpuOptions::default(), Precision::Exact).unwrap();
    let lines = [
        "embed",
        "matmul q (Q8_0 × f32), k (Q8_0 × f32), v (Q8_0 × f32)",
        "cache_write",
        "attention",
        "matmul o (Q8_0 × f32) add",
        "matmul gate (Q8_0 × f32) gate up (Q8_0 × f32)",
        "select",
    ];
    assert_eq!(runner.explain(&step).unwrap(), lines);
    step.read_hidden = false;
    assert_eq!(
        runner.explain(&step).unwrap(),
        ["embed", "matmul k (Q8_0 × f32), v (Q8_0 × f32)", "cache_write"]
    );
}

#[test]
fn an_exact_step_of_a_fast_program_equals_that_of_an_exact_program() {
    let (mut runner, [fast, _]) = layer(CpuOptions::default(), Precision::Fast).unwrap();
    let mut exact = fast.clone();
    exact.exact = true;
    assert_eq!(runner.explain(&fast).unwrap()[4], "matmul o (Q8_0 × int8) add");
    assert_eq!(runner.explain(&exact).unwrap()[4], "matmul o (Q8_0 × f32) add");

    let (mut exact_runner, _) = layer(CpuOptions::default(), Precision::Exact).unwrap();
    let expected = block_on(exact_runner.submit(std::slice::from_ref(&fast))).unwrap();
    let outputs = block_on(runner.submit(&[fast, exact])).unwrap();
    assert_ne!(outputs[0], expected[0]);
    assert_eq!(outputs[1], expected[0]);
}

#[test]
fn the_number_of_threads_does_not_change_a_result() {
    let outputs = |threads| {
        let (mut runner, steps) = layer(CpuOptions::default().threads(threads), Precision::Fast).unwrap();
        block_on(runner.submit(&steps)).unwrap()
    };
    let alone = outputs(1);
    assert!(alone.iter().all(|output| output.hidden.iter().any(|x| x.is_normal())));
    assert_eq!(outputs(5), alone);
}

#[test]
fn a_state_that_several_tasks_convolve_and_copy_matches_the_reference() {
    let channels = 10_005;
    let taps = 8;
    let mut program = Program::new();
    let plan = program.add_plan();
    let table = program.add_weight("table", Format::F32, channels, 5).unwrap();
    let weight = program.add_weight("taps", Format::F32, taps, channels).unwrap();
    let state = program.add_state((taps - 1) * channels).unwrap();
    let mut push = |op| program.push(plan, op).unwrap();
    let x = push(Op::Embed { table });
    let x = push(Op::Conv { x, weight, bias: None, state, activation: Activation::Silu });
    let hidden = push(Op::Select { x });
    program.set_hidden(plan, hidden).unwrap();
    let program = Arc::new(program);

    let step = |position, state_slot| {
        let input = StepInput::Tokens { position, ids: (0..40).map(|i| i * i % 5).collect() };
        let mut step = Step::new(plan, vec![Sequence::new(0, input, Vec::new())]);
        step.sequences[0].state_slot = state_slot;
        step.sequences[0].select = vec![0, 39];
        step.read_hidden = true;
        step
    };
    let mut steps = [step(0, 0), step(40, 1)];
    steps[1].copies = vec![BlockCopy { pool: Pool::StateSlots, from: 0, to: 1 }];
    let run = |backend: &dyn Backend| {
        let capacity = Capacity { tokens: 40, selected: 2, slots: 1, decode_steps: 1 };
        let mut runner = backend.compile(program.clone(), capacity, Precision::Fast).unwrap();
        for (id, weight) in program.weights() {
            let values: Vec<_> = (0..weight.rows * weight.columns).map(|i| (i as f32).sin()).collect();
            block_on(runner.upload(id, 0, bytemuck::cast_slice(&values))).unwrap();
        }
        block_on(runner.reserve(Pool::StateSlots, 2)).unwrap();
        block_on(runner.submit(&steps)).unwrap().pop().unwrap().hidden
    };
    let expected = run(&Reference::new());
    let found = run(&Cpu::new(CpuOptions::default().threads(3)).unwrap());
    assert_eq!(found.len(), 2 * channels as usize);
    assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4));
}

#[test]
fn memory_that_is_not_there_is_an_error() {
    let mut program = Program::new();
    let plan = program.add_plan();
    let table = program.add_weight("vast", Format::F32, 1 << 24, 1 << 24).unwrap();
    program.push(plan, Op::Embed { table }).unwrap();
    let capacity = Capacity { tokens: 1, selected: 1, slots: 1, decode_steps: 1 };
    let compiled =
        Cpu::new(CpuOptions::default()).unwrap().compile(Arc::new(program), capacity, Precision::Fast);
    assert!(matches!(compiled, Err(Error::OutOfMemory(_))));
    assert!(matches!(Buffer::in_huge_pages(1 << 60, "it"), Err(Error::OutOfMemory(_))));
}

#[test]
fn a_growth_that_finds_no_memory_takes_none_and_keeps_the_cache() {
    let (mut undisturbed, steps) = layer(CpuOptions::default(), Precision::Fast).unwrap();
    let expected = block_on(undisturbed.submit(&steps)).unwrap();

    // Ids are indices, so this names the layer's one group too.
    let pool = Pool::Pages(Program::new().add_kv_cache_group(None).unwrap());
    let (mut runner, _) = layer(CpuOptions::default(), Precision::Fast).unwrap();
    block_on(runner.submit(&steps[..1])).unwrap();
    let before = runner.memory_in_use();
    let too_many = runner.limit(pool) + 1;
    assert!(matches!(block_on(runner.reserve(pool, too_many)), Err(Error::OutOfMemory(_))));
    assert_eq!(runner.memory_in_use(), before);
    assert_eq!(block_on(runner.submit(&steps[1..])).unwrap(), expected[1..]);
}

#[test]
fn memory_follows_the_fewer_of_a_buffers_rows_and_a_steps() {
    let bytes = |buffer_rows, rows| {
        let mut program = Program::new();
        let plan = program.add_plan();
        let buffer = program.add_buffer(1000, buffer_rows)?;
        let x = program.push(plan, Op::Load { buffer })?;
        program.push(plan, Op::Store { x, buffer, column: 0 })?;
        let capacity = Capacity { tokens: rows, selected: 1, slots: 4, decode_steps: 1 };
        let runner = Cpu::new(CpuOptions::default())?.compile(Arc::new(program), capacity, Precision::Fast);
        runner.map(|runner| runner.memory_in_use())
    };
    let small = bytes(16, 16).unwrap();
    assert_eq!([bytes(1 << 24, 16), bytes(16, 512), bytes(17, 17)], [Ok(small), Ok(small), Ok(small + 8000)]);
}

#[test]
fn impossible_options_are_refused_with_the_choices() {
    let foreign = if cfg!(target_arch = "aarch64") { Isa::Avx2 } else { Isa::Neon };
    let refusal = |options| Cpu::new(options).unwrap_err().to_string();
    assert!(refusal(CpuOptions::default().isa(foreign)).ends_with("portable"));
    assert_eq!(refusal(CpuOptions::default().threads(0)), "cannot use 0 threads; choose 1 to 1024");
    assert_eq!("AVX2".parse(), Ok(Isa::Avx2));
    assert!("sse".parse::<Isa>().unwrap_err().to_string().starts_with("`sse` is not"));
}
