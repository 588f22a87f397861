//! Makes each GPU allocation run out of memory in turn. The failure is reported either at once, or late as in a
//! browser.

use std::sync::Arc;

use futures_lite::future::block_on;
use weftline_backend_wgpu::{Features, Gpu};
use weftline_kernels::{
    Attention, Backend, BlockCopy, CacheEncoding, Capacity, Error, Format, Op, Output, Pool, Precision,
    Program, Result, Runner, Sampling, Sequence, Step, StepInput,
};
use weftline_sampling::{Sampler, Settings};

use crate::gpu::{open, options};

const WIDTH: u32 = 32;
const LAYERS: u32 = 3;
const PAGES: u32 = 2;

/// Each device, and whether it reports failures late.
fn devices() -> [(Gpu, bool); 2] {
    [(open(options(Features::Native)), false), (open(options(Features::Minimal)), true)]
}

/// A few layers of attention, with an empty pool of pages.
struct Model {
    runner: Box<dyn Runner>,
    pool: Pool,
    /// Feeds a prompt, and starts a sampler with a penalty.
    prompt: Step,
    /// Copies the prompt's page, and goes on from the sampled token in the copy.
    decode: Step,
}

impl Model {
    fn load(gpu: &Gpu) -> Result<Self> {
        let mut program = Program::new();
        let plan = program.add_plan();
        let group = program.add_kv_cache_group(None)?;
        let table = program.add_weight("table", Format::F32, WIDTH, WIDTH)?;
        let weight = program.add_weight("norm", Format::F32, WIDTH, 1)?;
        let mut x = program.push(plan, Op::Embed { table })?;
        for _ in 0..LAYERS {
            let cache = program.add_kv_cache(group, 1, WIDTH, CacheEncoding::F32)?;
            program.push(plan, Op::CacheWrite { keys: x, values: x, cache })?;
            x = program.push(plan, Op::Attention(Attention::new(x, cache, 0.1)))?;
        }
        let x = program.push(plan, Op::Select { x })?;
        let logits = program.push(plan, Op::Norm { x, weight: Some(weight), size: WIDTH, eps: 1e-5 })?;
        program.set_logits(plan, logits)?;
        program.push(plan, Op::Sample { logits })?;

        let program = Arc::new(program);
        let capacity = Capacity { tokens: 4, selected: 1, slots: 1, decode_steps: 1 };
        let mut runner = gpu.compile(program.clone(), capacity, Precision::Fast)?;
        for (id, weight) in program.weights() {
            let values: Vec<f32> =
                (1..=weight.columns * weight.rows).map(|at| ((at * at) as f32).sin()).collect();
            block_on(runner.upload(id, 0, &Format::F32.encode(&values).unwrap()))?;
        }

        let step = |input: StepInput, page: u32, sampling: Sampling| {
            let mut sequence = Sequence::new(0, input, vec![vec![page]]);
            sequence.select = vec![sequence.input.tokens() - 1];
            sequence.sampling = Some(sampling);
            let mut step = Step::new(plan, vec![sequence]);
            step.read_logits = true;
            step
        };
        let mut settings = Settings::greedy();
        settings.presence_penalty = 5.0;
        let sampler = Arc::new(Sampler::new(settings, WIDTH, &[]).unwrap());
        let ids = vec![3, 1, 4, 5];
        let prompt =
            step(StepInput::Tokens { position: 0, ids }, 1, Sampling::Start { sampler, stop: Vec::new() });
        let mut decode = step(StepInput::LastSampled, 0, Sampling::Continue);
        let pool = Pool::Pages(group);
        decode.copies.push(BlockCopy { pool, from: 1, to: 0 });
        Ok(Self { runner, pool, prompt, decode })
    }

    fn reserve(&mut self, pages: u32) -> Result<()> {
        block_on(self.runner.reserve(self.pool, pages))
    }

    /// Submits the prompt and the decode step before it awaits either, as an engine does.
    fn reply(&mut self) -> Result<Vec<Output>> {
        let prompt = self.runner.submit(std::slice::from_ref(&self.prompt));
        let decode = self.runner.submit(std::slice::from_ref(&self.decode));
        let prompt = block_on(prompt);
        let decode = block_on(decode);
        assert!(prompt.is_ok() || decode.is_err(), "a step succeeded without the one before it");
        Ok([prompt?, decode?].concat())
    }
}

fn undisturbed_reply(gpu: &Gpu) -> Result<Vec<Output>> {
    let mut model = Model::load(gpu)?;
    model.reserve(PAGES)?;
    model.reply()
}

#[test]
fn a_failed_growth_frees_what_it_took_and_keeps_the_cache() -> Result<()> {
    for (gpu, late) in devices() {
        let expected = undisturbed_reply(&gpu)?;
        for nth in 1..=LAYERS {
            let mut model = Model::load(&gpu)?;
            let fail_to_reserve = |model: &mut Model, pages: u32| {
                let before = model.runner.memory_in_use();
                gpu.fail_allocation(nth, late);
                assert_eq!(model.reserve(pages), Err(Error::OutOfMemory("the KV cache".into())));
                assert_eq!(model.runner.memory_in_use(), before);
            };
            fail_to_reserve(&mut model, PAGES);
            model.reserve(PAGES)?;
            block_on(model.runner.submit(std::slice::from_ref(&model.prompt)))?;
            fail_to_reserve(&mut model, 100);
            assert_eq!(block_on(model.runner.submit(std::slice::from_ref(&model.decode)))?, expected[1..]);
            model.reserve(100)?;
            assert_eq!(model.reply()?, expected);
        }
    }
    Ok(())
}

#[test]
fn the_runner_stays_usable_whichever_buffer_of_a_step_finds_no_memory() -> Result<()> {
    for (gpu, late) in devices() {
        let expected = undisturbed_reply(&gpu)?;
        let mut failures = 0;
        loop {
            let mut model = Model::load(&gpu)?;
            model.reserve(PAGES)?;
            gpu.fail_allocation(failures + 1, late);
            match model.reply() {
                Err(Error::OutOfMemory(_)) => failures += 1,
                // The reply makes fewer allocations than that.
                outcome => {
                    assert_eq!(outcome?, expected);
                    break;
                }
            }
            assert_eq!(model.reply()?, expected, "after allocation {failures} failed");
        }
        assert!(failures >= 10, "only {failures} allocations were failed");
    }
    Ok(())
}

#[test]
fn weights_that_find_no_memory_fail_the_load_as_out_of_memory() {
    for (gpu, late) in devices() {
        gpu.fail_allocation(1, late);
        let outcome = Model::load(&gpu).map(drop);
        assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{outcome:?}");
        assert_eq!(Model::load(&gpu).map(drop), Ok(()));
    }
}
