//! Real architectures through the engine, against the answers of `transformers`.

use std::ops::ControlFlow;

use futures_lite::future::{block_on, or};
use weftline_backend_cpu::Reference;
use weftline_engine::{Blueprint, Checkpoint, Engine, ReadoutRequest};
use weftline_kernels::{Backend, Precision};

use crate::models_support::{Answers, exact, tiny};

#[test]
fn a_readout_that_continues_from_the_cache_gives_the_expected_answers() {
    for name in ["llama", "gemma3", "gemma4", "lfm2", "qwen35"] {
        let checkpoint = Checkpoint::open(tiny(name).join("model.gguf")).unwrap();
        let (blueprint, backend) = (Blueprint::new(&checkpoint, &exact()).unwrap(), Reference::new());
        let program = blueprint.program();
        let builder =
            Engine::builder(program.clone(), blueprint.plan(), blueprint.context_length(), backend.device());
        let mut runner = backend.compile(program.clone(), builder.capacity(), Precision::Exact).unwrap();
        block_on(blueprint.upload(&checkpoint, &mut *runner, |_, _| ControlFlow::Continue(()))).unwrap();
        let (engine, work) = builder.start(runner).unwrap();

        let expected = Answers::of(name);
        let read_in_turn = async {
            let (mut found, mut known) = (Answers { logits: vec![], hidden: vec![], ..expected.clone() }, 0);
            for &at in &expected.positions {
                let readout =
                    engine.readout(ReadoutRequest::new(&expected.ids[..], [at])).unwrap().await.unwrap();
                assert_eq!(readout.usage.cached_tokens, known, "{name}");
                found.logits.extend(readout.logits);
                found.hidden.extend(readout.hidden);
                known = at + 1;
            }
            found.error(&expected)
        };
        let error = block_on(or(read_in_turn, async {
            work.await;
            f64::INFINITY
        }));
        assert!(error < 1e-4, "{name} is off by {error}");
    }
}
