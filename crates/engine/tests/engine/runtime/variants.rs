//! Sequences that one model computes in different ways never share a step or a KV cache entry.

use weftline_backend_cpu::Reference;
use weftline_engine::{Prompt, ReadoutRequest, Request};
use weftline_sampling::Sampler;

use super::programs::{KINDS, Kind, tokens};
use super::rig::{Rig, Setup, greedy, lively};
use super::tiny::{Drafts, Tiny, cpu, dspark, error};
use crate::models_support::{Answers, Stored};

/// The context that the tiny Phi-3 was "trained" on.
const ORIGINAL_CONTEXT: usize = 32;

#[test]
fn exact_and_fast_requests_take_turns_and_share_no_prefix() {
    for kind in KINDS {
        let mut rig = Setup::overlapping(kind).start();
        let prompt = |exact| Prompt::new(tokens(1, 200)).exact(exact);
        let both = rig.engine.generate_all([false, true].map(|exact| greedy(prompt(exact), 9))).unwrap();
        for generation in both {
            assert_eq!(rig.finish(generation.reply()).unwrap().usage.cached_tokens, 0);
        }
        let exactness: Vec<_> = rig.log().steps.iter().map(|step| step.exact).collect();
        assert!(exactness.windows(2).all(|pair| pair[0] != pair[1]), "{exactness:?}");
        assert!(rig.log().steps.iter().all(|step| step.sequences.len() == 1));
        assert!(rig.reply(greedy(prompt(true), 1)).unwrap().usage.cached_tokens >= 136);
        rig.assert_no_leak();
    }
}

#[test]
fn an_exact_snapshot_is_continued_exactly_and_a_fast_one_never_serves_an_exact_request() {
    for exact_snapshot in [true, false] {
        let mut rig = Setup::new(Kind::Dense).start();
        let prompt = Prompt::new(tokens(1, 50)).exact(exact_snapshot);
        let snapshot = rig.finish(rig.engine.snapshot(prompt).unwrap()).unwrap();
        let earlier_steps = rig.log().steps.len();
        let reply = rig.reply(greedy(snapshot.extend(&[1]).exact(!exact_snapshot), 2)).unwrap();
        assert_eq!(reply.usage.cached_tokens, if exact_snapshot { 50 } else { 0 });
        assert!(rig.log().steps[earlier_steps..].iter().all(|step| step.exact));
    }
}

/// The tiny Phi-3 with only one of its two sets of factors, which it then uses at every length.
fn phi3_with_only(kept: &str, dropped: &str) -> Rig {
    let mut tiny = Tiny::new("phi3-published");
    tiny.model.take(&format!("rope_factors_{dropped}.weight"));
    let factors = tiny.model.take(&format!("rope_factors_{kept}.weight"));
    tiny.model.tensors.push(Stored { name: "rope_freqs.weight".into(), ..factors });
    tiny.start()
}

#[test]
fn the_length_of_a_prompt_chooses_its_rope_factors() {
    let expected = Answers::of("phi3-published");
    let mut rig = Tiny::new("phi3-published").start();
    let mut short = phi3_with_only("short", "long");
    let mut long = phi3_with_only("long", "short");
    let ids = &expected.ids;
    assert!(error(&short.logits(&ids[..20], [19]), &long.logits(&ids[..20], [19])) > 1e-2);

    // Each prompt is a prefix of the next or of the last, which the prefix cache must not mix up.
    assert_eq!(rig.logits(&ids[..20], [19]), short.logits(&ids[..20], [19]));
    assert!(error(&rig.logits(ids, expected.positions.clone()), &expected.logits) < 1e-4);
    assert_eq!(rig.logits(&ids[..32], [31]), short.logits(&ids[..32], [31]));
    assert_eq!(rig.logits(&ids[..33], [19, 32]), long.logits(&ids[..33], [19, 32]));
    assert_eq!(rig.logits(&ids[..33], [19]), long.logits(&ids[..33], [19]));

    let snapshot = rig.finish(rig.engine.snapshot(&ids[..20]).unwrap()).unwrap();
    let continued = rig.engine.readout(ReadoutRequest::new(snapshot.extend(&ids[20..40]), [39])).unwrap();
    assert_eq!(rig.finish(continued).unwrap().logits, long.logits(&ids[..40], [39]));
}

#[test]
fn a_reply_that_outgrows_the_original_context_is_computed_again_with_the_long_factors() {
    let prompt = Answers::of("phi3-published").ids[..20].to_vec();
    let mut short = phi3_with_only("short", "long");
    let mut long = phi3_with_only("long", "short");
    let mut ids = prompt.clone();
    let vocabulary = short.logits(&ids, [0])[0].len() as u32;
    let mut sampler = Sampler::new(lively(3), vocabulary, &ids).unwrap();
    while ids.len() < 50 {
        let model = if ids.len() <= ORIGINAL_CONTEXT { &mut short } else { &mut long };
        let token = sampler.draw(&model.logits(&ids, [ids.len() as u32 - 1])[0], None).unwrap();
        sampler.observe(token);
        ids.push(token);
    }

    let plain = Tiny::new("phi3-published");
    let request = || Request::new(prompt.clone()).settings(lively(3)).max_tokens(30);
    for drafts in [Drafts::None, Drafts::Lookup, plain.sibling(), Drafts::Model(dspark())] {
        for setup in [Setup::new(Kind::Dense), Setup::overlapping(Kind::Dense)] {
            let mut rig =
                plain.drafts(drafts.clone()).start_with(&setup, &Reference::new(), |builder| builder);
            assert_eq!(rig.reply(request()).unwrap().ids, ids[20..]);
            assert_eq!(rig.reply(request().log_probs(0)).unwrap().ids, ids[20..]);
            rig.assert_no_leak();
        }
    }
    assert_eq!(plain.start_on(&cpu()).reply(request()).unwrap().ids, ids[20..]);
}
