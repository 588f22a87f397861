//! The DSpark draft against DeepSpec's answers, and the drafts that are refused.

use futures_lite::future::block_on;
use serde::Deserialize;
use weftline_backend_cpu::Reference;
use weftline_gguf::Array;
use weftline_kernels::{Backend, Pool, Sequence, Step, StepInput};

use super::rig::greedy;
use super::tiny::{Drafts, Tiny, cpu, dspark, error, gpu};
use crate::models_support::{Edit, Stored, refusal, tiny};

#[derive(Deserialize)]
struct Expected {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    context: Vec<u32>,
    anchor: u32,
    draft: Vec<u32>,
    confidence: Vec<f32>,
    first_logits: Vec<f32>,
    last_logits: Vec<f32>,
}

fn cases() -> Vec<Case> {
    serde_json::from_slice::<Expected>(&std::fs::read(tiny("../dspark/expected.json")).unwrap())
        .unwrap()
        .cases
}

/// Runs the plans by hand, as the engine never reads their logits.
fn check(backend: &dyn Backend, tolerance: f64) {
    let model = Tiny::new("llama").drafts(Drafts::Model(dspark()));
    let blueprint = model.blueprint().unwrap();
    let mut runner = model.load(&blueprint, &blueprint.engine(backend.device()), backend).target;
    let program = blueprint.program();
    block_on(runner.reserve(Pool::Pages(program.kv_cache_groups().next().unwrap().0), 2)).unwrap();
    let [target, block, markov, confidence] = program.plans().map(|(id, _)| id).collect::<Vec<_>>()[..]
    else {
        panic!("there should be four plans");
    };
    for case in cases() {
        let position = case.context.len() as u32;
        let previous = [&[case.anchor], &case.draft[..6]].concat();
        let step = |plan, position, ids: &[u32]| {
            let mut sequence =
                Sequence::new(0, StepInput::Tokens { position, ids: ids.into() }, vec![vec![1, 0]]);
            sequence.select.extend((0..7).filter(|_| plan == markov || plan == confidence));
            let mut step = Step::new(plan, vec![sequence]);
            step.read_logits = plan == markov;
            step.read_hidden = plan == confidence;
            step
        };
        let masked = [&[case.anchor], &[287; 6][..]].concat();
        let steps = [
            step(target, 0, &case.context),
            step(block, position, &masked),
            step(markov, position, &previous),
            step(confidence, position, &previous),
        ];
        let outputs = block_on(runner.submit(&steps)).unwrap();
        let logits: Vec<_> = outputs[2].logits.chunks(288).map(Vec::from).collect();
        let chances = outputs[3].hidden.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
        let found = [logits[0].clone(), logits[6].clone(), chances];
        let error = error(&found, &[case.first_logits, case.last_logits, case.confidence]);
        assert!(error < tolerance, "it is off by {error}");
    }

    // With a hook the drafts pass through the host, and the hook can force the anchor.
    let mut rig = model.start_on(backend);
    for Case { context, anchor, draft, .. } in cases() {
        rig.log().steps.clear();
        let hook = move |_: &[u32], logits: &mut [f32]| logits[anchor as usize] += 1000.0;
        rig.reply(greedy(&context[..], 9).logits_hook(hook)).unwrap();
        let round = StepInput::Tokens { position: context.len() as u32, ids: [vec![anchor], draft].concat() };
        assert!(
            rig.log().steps.iter().any(|step| step.sequences[0].input == round),
            "no step took {round:?}"
        );
    }
}

#[test]
fn on_the_reference() {
    check(&Reference::new(), 1e-4);
}

#[test]
fn on_the_cpu() {
    check(&cpu(), 1e-3);
}

#[test]
fn on_the_gpu() {
    check(&gpu(), 1e-3);
}

#[test]
fn a_round_is_one_submission_that_reads_back_only_tokens() {
    for name in ["llama", "qwen35"] {
        let mut rig = Tiny::new(name).drafts(Drafts::Model(dspark())).start();
        let rounds = rig.reply(greedy(vec![5, 9, 2], 30)).unwrap().usage.speculation.rounds as usize;
        let log = rig.log();
        // The prompt comes first, and a last token may have no room for a draft.
        assert!(rounds > 10 && log.submissions.len() <= rounds + 2, "{name}: {:?}", log.submissions);
        assert!(!log.steps.iter().any(|step| step.read_logits || step.read_hidden));
    }
}

#[test]
fn where_the_host_draws_a_draft_is_cut_at_low_confidence() {
    let mut draft = dspark();
    draft.take("conf_proj.bias");
    draft.tensors.push(Stored::floats("conf_proj.bias", &[1], &[-20.0]));
    let plain = Tiny::new("llama");
    let request = || greedy(vec![5, 9, 2], 12).log_probs(0);
    let reply = plain.drafts(Drafts::Model(draft)).start().reply(request()).unwrap();
    assert_eq!(reply.ids, plain.start().reply(request()).unwrap().ids);
    assert_eq!((reply.usage.speculation.rounds, reply.usage.speculation.drafted), (10, 0));
}

#[test]
fn a_draft_that_does_not_fit_is_refused_by_name() {
    let with = |name| {
        let mut draft = dspark();
        draft.tensors.push(Stored::floats(name, &[1], &[0.0]));
        draft
    };
    let resized = |mut draft: Edit, name, columns, rows| {
        draft.take(name);
        draft.tensors.push(Stored::floats(name, &[columns, rows], &vec![0.0; (columns * rows) as usize]));
        draft
    };
    let mut without_markov = dspark();
    without_markov.take("markov_w1.weight");
    let mut wide = resized(Edit::of("llama"), "token_embd.weight", 64, 2000);
    wide.tensors.retain(|tensor| tensor.name != "output.weight");
    let drafts = [
        (dspark().set("dflash.embedding_length", 128_u32), "`embedding_length` is 128, and the model's 64"),
        (dspark().set("dflash.target_layers", Array::U32(vec![1, 30])), "`target_layers` are [1, 30]"),
        (dspark().set("dflash.target_layers", Array::U32(vec![1])), "fc.weight"),
        (dspark().set("tokenizer.ggml.mask_token_id", 288_u32), "mask_token_id"),
        (dspark().set("dflash.sample_from_anchor", false), "dflash.sample_from_anchor"),
        (dspark().set("dflash.block_size", 0_u32), "dflash.block_size"),
        (resized(dspark(), "markov_w1.weight", 32, 300), "300 tokens, and the model's 288"),
        (without_markov, "markov_w1.weight"),
        (with("selector_hidden.weight"), "`selector_hidden`"),
        (with("joint_proj.weight"), "`joint_proj`"),
        (with("blk.0.attn_sinks.weight"), "`attn_sinks`"),
        (with("d2t"), "`d2t`"),
        (wide, "2000 tokens, and the model's 288"),
    ];
    for (draft, named) in drafts {
        let message = Tiny::new("llama").drafts(Drafts::Model(draft)).blueprint().unwrap_err();
        assert!(message.contains(named) && message.contains("draft"), "{message}");
    }
    assert!(refusal(&dspark().checkpoint()).contains("is a draft, which cannot run alone"));
}
