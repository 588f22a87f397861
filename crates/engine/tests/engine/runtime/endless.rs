//! Sequences that outgrow the context.

use weftline_backend_cpu::Reference;
use weftline_engine::{CacheType, Error, Finish};
use weftline_kernels::{Backend, Device};

use super::programs::tokens;
use super::rig::greedy;
use super::tiny::{Tiny, cpu, error, gpu};

fn endless(model: &Tiny, kept: u32) -> Tiny {
    model.options(|options| options.endless(true).context(kept))
}

/// In a first layer, keys depend on no other token. So a model of one layer must give just what it gives
/// for a text of only the tokens that are kept.
fn sees_the_first_and_the_latest(backend: &dyn Backend, name: &str, tolerance: f64) {
    let mut model = Tiny::new(name);
    let kept = 75;
    model
        .model
        .tensors
        .retain(|tensor| !tensor.name.starts_with("blk.") || tensor.name.starts_with("blk.0."));
    model.model = model.model.set(&format!("{name}.block_count"), 1_u32);
    let ids = tokens(3, 800);
    let at = [20, 72, 74, 75, 76, 300, 799];
    let mut plain = model.start();
    let expected = at.map(|at: u32| {
        let text = [&ids[..4], &ids[(at + 5).saturating_sub(kept).max(4) as usize..=at as usize]].concat();
        plain.logits(&text, [text.len() as u32 - 1]).remove(0)
    });
    let error = error(&endless(&model, kept).start_on(backend).logits(&ids, at), &expected);
    assert!(error < tolerance, "{name} is off by {error}");
}

#[test]
fn attention_sees_the_first_and_the_latest_tokens() {
    for name in ["llama", "mistral3", "phi3", "qwen3"] {
        sees_the_first_and_the_latest(&Reference::new(), name, 1e-4);
        sees_the_first_and_the_latest(&cpu(), name, 1e-3);
    }
}

#[test]
fn so_it_does_on_the_gpu() {
    sees_the_first_and_the_latest(&gpu(), "llama", 1e-3);
}

#[test]
fn a_reply_runs_ten_contexts_in_flat_memory() {
    for (name, cache) in [("llama", CacheType::Q4_0), ("gemma4", CacheType::F16), ("qwen35", CacheType::Q8_0)]
    {
        let mut rig = endless(&Tiny::new(name), 64).options(|options| options.cache(cache)).start_on(&cpu());
        assert!(rig.engine.is_endless() && rig.engine.context() == 64);
        let generation = rig.engine.generate(greedy(tokens(1, 10), 640).buffer(640)).unwrap();
        let mut tick = || {
            rig.tick();
            let stats = rig.engine.stats();
            (stats.device_bytes, stats.pool_bytes, stats.used_bytes)
        };
        let mut most_in = |steps| (0..steps).map(|_| tick()).max();
        let early = most_in(160);
        let late = most_in(470);
        assert_eq!(early, late, "{name}");
        let reply = rig.finish(generation.reply()).unwrap();
        assert_eq!((reply.ids.len(), reply.finish), (640, Finish::Length));
        rig.assert_no_leak();
    }
}

#[test]
fn what_is_kept_must_fit() {
    let model = Tiny::new("llama");
    let mut device = Device::new("small");
    assert!(endless(&model, 8).blueprint().unwrap_err().contains("keeps from 16"));
    let builder = |kept, device: &Device| endless(&model, kept).blueprint().unwrap().engine(device);
    device.memory = Some(builder(2000, &device).estimate().total());
    let Err(Error::ContextTooLarge { context: 4000, fits }) = builder(4000, &device).fitted_context() else {
        panic!("4000 tokens should not fit");
    };
    assert!(fits > 1900, "{fits}");
    assert_eq!(builder(fits, &device).fitted_context(), Ok(fits));
}
