use std::sync::mpsc;
use std::thread;

use futures_lite::StreamExt;
use futures_lite::future::block_on;
use serde_json::Value;
use weftline::{BackendKind, Error, Event, Finish, Model, Request};

use crate::support::{edited_llama, greedy, on_reference, tiny, tiny_folder};

const PROMPT: &[u32] = &[27, 78, 127, 204];

fn ids(request: Request) -> Vec<u32> {
    request.run().unwrap().ids
}

/// Checks the tiny llama's logits and hidden states against transformers', by relative L2 error.
pub fn assert_readout(model: &Model, tolerance: f32) {
    let expected = std::fs::read_to_string(tiny_folder("llama").join("expected.json")).unwrap();
    let expected: Value = serde_json::from_str(&expected).unwrap();
    let list = |key: &str| serde_json::from_value::<Vec<u32>>(expected[key].clone()).unwrap();
    let readout = model.readout(&list("ids"), &list("positions")).unwrap();
    for (key, found) in [("logits", readout.logits.concat()), ("hidden", readout.hidden.concat())] {
        let wanted = serde_json::from_value::<Vec<Vec<f32>>>(expected[key].clone()).unwrap().concat();
        assert_eq!(found.len(), wanted.len());
        let error: f32 = found.iter().zip(&wanted).map(|(a, b)| (a - b).powi(2)).sum();
        let relative = (error / wanted.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(relative < tolerance, "{key} on {}: {relative}", model.device());
    }
}

#[test]
fn readouts_match_transformers_from_the_file_and_the_folder() {
    for source in ["model.gguf", "hf"] {
        for (backend, tolerance) in [(BackendKind::Reference, 1e-4), (BackendKind::Cpu, 1e-2)] {
            let model = Model::builder().backend(backend).open(tiny_folder("llama").join(source)).unwrap();
            assert_readout(&model, tolerance);
        }
    }
}

#[test]
fn the_iterator_and_the_stream_give_the_pieces_of_the_whole_reply() {
    let model = tiny("llama");
    let start = || greedy(model.generate(PROMPT), 20).stream().unwrap();
    let whole = start().wait().unwrap();
    let blocking: Vec<_> = Iterator::collect(start());
    let streamed: Vec<_> = block_on(StreamExt::collect(start()));
    for events in [blocking, streamed] {
        let events: Vec<Event> = events.into_iter().map(Result::unwrap).collect();
        assert_eq!(events.iter().map(Event::text).collect::<String>(), whole.text);
        assert!(matches!(events.first(), Some(Event::Prefill(progress)) if progress.total == 4));
        assert!(matches!(events.last(), Some(Event::Done(reply)) if reply.ids == whole.ids));
    }
}

#[test]
fn each_request_has_a_fresh_seed_that_gives_its_reply_again() {
    let model = tiny("llama");
    let request = || model.generate(PROMPT).temperature(2.0).max_tokens(24).ignore_eos(true);
    let generation = request().stream().unwrap();
    let seed = generation.seed();
    let reply = generation.wait().unwrap();
    assert_eq!(ids(request().seed(seed)), reply.ids);
    assert_ne!(ids(request()), reply.ids);
}

#[test]
fn the_models_own_sampling_defaults_apply() {
    let file = edited_llama(|metadata| drop(metadata.insert("general.sampling.temp", 0.0_f32)));
    let model = on_reference().open(file).unwrap();
    assert_eq!((model.sampling_defaults().temperature, model.sampling_defaults().top_k), (0.0, 40));
    let by_default = ids(model.generate(PROMPT).max_tokens(24).ignore_eos(true));
    assert_eq!(by_default, ids(greedy(model.generate(PROMPT), 24)));
}

#[test]
fn a_hook_can_write_the_reply_and_stops_and_stop_tokens_end_it() {
    let model = tiny("llama");
    let scripted = |script: Vec<u32>| {
        model.generate(PROMPT).logits_hook(move |seen, logits| {
            logits.fill(f32::NEG_INFINITY);
            logits[script[seen.len() - PROMPT.len()] as usize] = 0.0;
        })
    };
    let script = [model.tokenizer().encode("a##ENDb"), vec![1, 5]].concat();
    let stopped = scripted(script.clone()).stop("unseen").stop("##END").run().unwrap();
    assert_eq!((&*stopped.text, stopped.finish), ("a", Finish::Stop("##END".into())));
    let ended = scripted(script.clone()).run().unwrap();
    assert_eq!(
        (&*ended.text, &ended.ids[..], ended.finish),
        ("a##ENDb", &script[..script.len() - 1], Finish::End)
    );
}

#[test]
fn log_probabilities_are_the_log_softmax_of_the_logits() {
    let model = tiny("llama");
    let logits = &model.readout(PROMPT, &[3]).unwrap().logits[0];
    let normaliser = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let mut events = greedy(model.generate(PROMPT), 1).log_probs(3).stream().unwrap();
    let token =
        Iterator::find_map(
            &mut events,
            |event| if let Ok(Event::Token(token)) = event { Some(token) } else { None },
        );
    let token = token.unwrap();
    let log_probs = token.log_probs.unwrap();
    assert!((log_probs.chosen - (logits[token.id as usize] - normaliser)).abs() < 1e-4);
    assert_eq!((log_probs.top.len(), log_probs.top[0]), (3, (token.id, log_probs.chosen)));
}

#[test]
fn a_snapshot_is_continued_without_being_evaluated_again() {
    let model = tiny("qwen35");
    let snapshot = model.snapshot(PROMPT).unwrap();
    let reply = greedy(model.generate(snapshot.extend(&[9, 8])), 8).run().unwrap();
    assert_eq!(reply.usage.cached_tokens, 4);
    let other = tiny("qwen35");
    assert_eq!(reply.ids, ids(greedy(other.generate([PROMPT, &[9, 8]].concat()), 8)));
    assert!(matches!(other.generate(snapshot.extend(&[9])).stream(), Err(Error::Engine(_))));
    assert!(matches!(model.complete("elsewhere").snapshot(&snapshot).stream(), Err(Error::Engine(_))));
}

#[test]
fn calls_from_several_threads_get_their_own_replies() {
    let model = tiny("llama");
    let request = |model: &Model, first: u32| greedy(model.generate(vec![first, 7]), 16);
    let alone: Vec<_> = (10..16).map(|first| ids(request(&model, first))).collect();
    let spawn = |(first, model)| thread::spawn(move || ids(request(&model, first)));
    let threads: Vec<_> = (10..16).map(|first| (first, model.clone())).map(spawn).collect();
    assert_eq!(threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>(), alone);

    let together = model.stream_all((10..16).map(|first| request(&model, first))).unwrap();
    assert_eq!(together.into_iter().map(|reply| reply.wait().unwrap().ids).collect::<Vec<_>>(), alone);
}

#[test]
fn a_handle_cancels_within_a_step_and_the_next_reply_is_whole() {
    let model = tiny("llama");
    let (reached, at_third) = mpsc::channel();
    let (resume, resumed) = mpsc::channel();
    let hold_third = move |seen: &[u32], _: &mut [f32]| {
        if seen.len() == PROMPT.len() + 2 {
            reached.send(()).unwrap();
            resumed.recv().unwrap()
        }
    };
    let generation = greedy(model.generate(PROMPT), 200).logits_hook(hold_third).stream().unwrap();
    at_third.recv().unwrap();
    generation.cancel_handle().cancel();
    resume.send(()).unwrap();
    let reply = generation.wait().unwrap();
    assert_eq!((reply.finish, reply.ids.len()), (Finish::Cancelled, 3));
    assert_eq!(ids(greedy(model.generate(PROMPT), 10))[..3], reply.ids);
}
