use weftline::{Error, Event, Finish, Model};

use crate::support::{Frail, edited_llama, greedy, on_reference, tiny_path};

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
    let reply = model.generate(vec![5; 60]).ignore_end_tokens(true).run().unwrap();
    assert_eq!((reply.finish, reply.ids.len()), (Finish::Length, 4));
}

#[test]
fn a_lost_device_fails_pending_and_later_calls_and_loading_again_works() {
    let open =
        |submissions| Model::builder().custom_backend(Frail::new(None, submissions)).open(tiny_path("llama"));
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
    let builder = |memory| Model::builder().custom_backend(Frail::new(Some(memory), 100));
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
