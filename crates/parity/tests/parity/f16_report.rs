//! `Runner::multiplies_in_f16` widens the suite's tolerances, so the GPU must report it for its f16 kernels only.

use std::sync::Arc;

use weftline_backend_wgpu::Features;
use weftline_kernels::{
    Attention, Backend, CacheEncoding, Capacity, Format, Op, Precision, Program, Result, Sequence, Step,
    StepInput,
};

use crate::gpu::{open, options};

const F16_RULES: [&str; 3] = ["matmul_coop", "matmul_f16", "attention_coop"];
const WIDTH: u32 = 128;

/// A program with a matmul and attention, and a step of `tokens` tokens that runs both.
fn layer(tokens: u32) -> Result<(Arc<Program>, Step)> {
    let mut program = Program::new();
    let plan = program.add_plan();
    let table = program.add_weight("table", Format::F32, WIDTH, 1)?;
    let weight = program.add_weight("matrix", Format::Q8_0, WIDTH, WIDTH)?;
    let group = program.add_kv_cache_group(None)?;
    let cache = program.add_kv_cache(group, 1, WIDTH, CacheEncoding::F16)?;
    let x = program.push(plan, Op::Embed { table })?;
    let x = program.push(plan, Op::MatMul { x, weight, bias: None })?;
    program.push(plan, Op::CacheWrite { keys: x, values: x, cache })?;
    let x = program.push(plan, Op::Attention(Attention::new(x, cache, 0.1)))?;
    let hidden = program.push(plan, Op::Select { x })?;
    program.set_hidden(plan, hidden)?;

    let input = StepInput::Tokens { position: 0, ids: vec![0; tokens as usize] };
    let mut sequence = Sequence::new(0, input, vec![vec![0, 1]]);
    sequence.select = vec![tokens - 1];
    let mut step = Step::new(plan, vec![sequence]);
    step.read_hidden = true;
    Ok((Arc::new(program), step))
}

#[test]
fn a_step_reports_f16_exactly_when_it_has_an_f16_kernel() -> Result<()> {
    let gpu = open(options(Features::Native));
    let capacity = Capacity { tokens: 64, selected: 1, slots: 1, decode_steps: 1 };
    for rule in gpu.rules() {
        for tokens in [1, 64] {
            let (program, mut step) = layer(tokens)?;
            let mut runner = gpu.preferring(rule)?.compile(program, capacity, Precision::Fast)?;
            let kernels = runner.explain(&step)?;
            let expected = kernels.iter().any(|line| F16_RULES.iter().any(|name| line.starts_with(name)));
            if tokens == 64 && F16_RULES.contains(&rule) {
                assert!(expected, "`{rule}` was not chosen: {kernels:?}");
            }
            assert_eq!(runner.multiplies_in_f16(&step)?, expected, "{kernels:?}");

            step.exact = true;
            assert!(!runner.multiplies_in_f16(&step)?, "an exact step under `{rule}`");
        }
    }
    Ok(())
}
