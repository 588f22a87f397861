use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline::{Error, Event, Finish, Model, engine, kernels};

use crate::support::{FaultyBackend, edited_llama, greedy, on_reference, tiny, tiny_path};

#[test]
fn a_bad_file_says_what_it_is() {
    let whole = std::fs::read(tiny_path("llama")).unwrap();
    let with =
        |key: &'static str, value: &'static str| edited_llama(|metadata| drop(metadata.insert(key, value)));
    let cases = [
        (Vec::new(), "empty"),
        (b"<!DOCTYPE html><html>Sign in</html>".to_vec(), "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
        (whole[..whole.len() / 2].to_vec(), "cut short"),
        (with("general.architecture", "mamba9"), "`mamba9` is not supported"),
        (with("tokenizer.ggml.pre", "odd-split"), "`odd-split`"),
    ];
    let folder = tempfile::tempdir().unwrap();
    for (bytes, cause) in cases {
        let path = folder.path().join("modèle 1.gguf");
        std::fs::write(&path, &bytes).unwrap();
        for error in [on_reference().open(&path).unwrap_err(), on_reference().open(bytes).unwrap_err()] {
            assert!(
                matches!(error, Error::Model(_)) && error.to_string().contains(cause),
                "{cause}: {error}"
            );
        }
    }
    assert!(on_reference().open("missing.gguf").unwrap_err().to_string().contains("missing.gguf"));
    assert!(on_reference().open(folder.path()).unwrap_err().to_string().contains("config.json"));
}

#[test]
fn a_prompt_beyond_the_context_is_refused_and_one_within_it_ends_with_length() {
    let model = on_reference().context(64).open(tiny_path("llama")).unwrap();
    assert!(matches!(
        model.generate(vec![5; 65]).stream(),
        Err(Error::ContextExceeded { tokens: 65, context: 64 })
    ));
    let reply = model.generate(vec![5; 60]).ignore_eos(true).run().unwrap();
    assert_eq!((reply.finish, reply.ids.len()), (Finish::Length, 4));
}

#[test]
fn a_lost_device_fails_pending_and_later_calls_and_loading_again_works() {
    let open = |submissions| {
        Model::builder().custom_backend(FaultyBackend::new(None, submissions)).open(tiny_path("llama"))
    };
    let model = open(3).unwrap();
    let events: Vec<_> = greedy(model.complete("hi"), 10).stream().unwrap().collect();
    assert_eq!(events.iter().filter(|event| matches!(event, Ok(Event::Token(_)))).count(), 3);
    assert!(matches!(events.last(), Some(Err(Error::DeviceLost(cause))) if cause == "unplugged"));
    assert!(matches!(model.health(), Err(Error::DeviceLost(_))));
    assert!(matches!(model.readout(&[5], &[0]), Err(Error::DeviceLost(_))));
    assert_eq!(greedy(open(100).unwrap().complete("hi"), 10).run().unwrap().ids.len(), 10);
}

#[test]
fn a_model_that_does_not_fit_is_refused_before_any_upload() {
    let builder = |memory| Model::builder().custom_backend(FaultyBackend::new(Some(memory), 100));
    let refused =
        builder(100_000).on_progress(|_| panic!("nothing may be uploaded")).open(tiny_path("llama"));
    assert!(
        matches!(refused, Err(Error::DoesNotFit { free: 100_000, needed: 197_920.., .. })),
        "{refused:?}"
    );

    let estimate = Model::builder().inspect(tiny_path("llama")).unwrap().memory().unwrap();
    let short = estimate.total() - estimate.sequence / 2;
    assert!(builder(short).open(tiny_path("llama")).unwrap().context() <= 128);
    assert!(matches!(
        builder(short).context(256).open(tiny_path("llama")),
        Err(Error::DoesNotFit { context: 256, .. })
    ));
}

#[test]
fn memory_that_runs_out_unannounced_is_an_error_and_the_next_run_works() {
    let estimate = Model::builder().inspect(tiny_path("llama")).unwrap().memory().unwrap();
    let room = Arc::new(AtomicU64::new(estimate.weights / 2));
    let open = || {
        let backend = FaultyBackend { room: Arc::clone(&room), ..FaultyBackend::new(None, u32::MAX) };
        Model::builder().custom_backend(backend).open(tiny_path("llama"))
    };
    let refused = open().unwrap_err();
    assert!(matches!(refused, Error::Device(kernels::Error::OutOfMemory(_))), "{refused}");
    assert_eq!(Arc::strong_count(&room), 1, "half of the model is still held");

    room.store(estimate.weights + 64 * estimate.per_token, Ordering::Relaxed);
    let model = open().unwrap();
    let request = |count| greedy(model.generate(vec![5; 10]), count);
    let mut ids = Vec::new();
    let mut failure = None;
    for event in request(100).stream().unwrap() {
        match event {
            Ok(Event::Token(token)) => ids.push(token.id),
            other => failure = other.err(),
        }
    }
    assert!(matches!(failure, Some(Error::Engine(engine::Error::OutOfMemory { tokens: 65 }))), "{failure:?}");
    assert_eq!(request(20).run().unwrap().ids, ids[..20]);

    // Another program has freed its memory.
    room.store(u64::MAX, Ordering::Relaxed);
    let whole = request(100).run().unwrap().ids;
    assert_eq!((whole.len(), &whole[..55]), (100, &ids[..]));
}

#[test]
fn a_request_of_another_model_is_refused() {
    let model = tiny("llama");
    let other = tiny("qwen3");
    let refusal = model.stream_all([model.complete("a"), other.complete("b")]).unwrap_err();
    assert!(refusal.to_string().contains("another model"), "{refusal}");
}
