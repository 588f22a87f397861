use std::sync::mpsc;

use futures_lite::future::block_on;
use weftline::{
    BackendKind, Builder, CacheType, Error, Format, Generation, LoadProgress, Model, Opening, Request,
};

use crate::support::{edited_llama, on_reference, tiny_path};

#[test]
fn handles_cross_threads() {
    fn shared<T: Clone + Send + Sync + 'static>() {}
    fn sent<T: Send + 'static>() {}
    shared::<(Model, weftline::CancelHandle, weftline::Snapshot)>();
    sent::<(Builder, Opening, Request, Generation, Error)>();
    let model = std::thread::spawn(|| on_reference().open(tiny_path("llama"))).join().unwrap().unwrap();
    assert_eq!((model.vocabulary(), model.hidden_size(), model.context()), (288, 64, 256));
}

#[test]
fn opening_is_a_future_that_reports_every_byte_of_the_estimate() {
    let (sender, reports) = mpsc::channel();
    let opening = on_reference()
        .on_progress(move |progress| sender.send(progress).unwrap())
        .open_async(tiny_path("llama"));
    assert_eq!(block_on(opening).unwrap().device().backend, Some(BackendKind::Reference));

    let weights = on_reference().inspect(tiny_path("llama")).unwrap().memory().unwrap().weights;
    let done = reports.iter().map(|progress| match progress {
        LoadProgress::Upload { done, total, .. } if total == weights => done,
        other => panic!("{other:?}"),
    });
    let done: Vec<_> = done.collect();
    assert!(done.is_sorted() && done.len() > 2);
    assert_eq!((done[0], done[done.len() - 1]), (0, weights));
}

#[test]
fn a_handle_or_a_drop_cancels_an_opening_at_the_next_chunk() {
    for by_handle in [true, false] {
        let (reported, reports) = mpsc::channel();
        let (resume, resumed) = mpsc::channel::<()>();
        let hold = move |_| {
            reported.send(()).unwrap();
            resumed.recv().unwrap_err();
        };
        let opening = on_reference().on_progress(hold).open_async(tiny_path("llama"));
        reports.recv().unwrap();
        if by_handle {
            opening.cancel_handle().cancel();
            drop(resume);
            assert!(matches!(opening.wait(), Err(Error::Cancelled)));
        } else {
            drop((opening, resume));
        }
        assert_eq!(reports.iter().count(), 0);
    }
}

#[test]
fn the_estimate_follows_the_options() {
    let estimate = |builder: Builder| builder.inspect(tiny_path("llama")).unwrap().memory().unwrap();
    // Two layers of keys and values, each two heads of 16.
    assert_eq!(estimate(Model::builder()).per_token, 2 * 2 * 32 * 2);
    assert_eq!(estimate(on_reference()).per_token, 2 * 2 * 32 * 4);
    assert_eq!(estimate(on_reference().cache_type(CacheType::F16).context(64)).sequence, 64 * 256);
    assert!(
        estimate(Model::builder().quantize(Format::Q8_0)).weights
            < estimate(Model::builder()).weights * 6 / 10
    );
}

#[test]
fn an_unsupported_model_can_still_be_inspected_and_tokenize() {
    let file = edited_llama(|metadata| drop(metadata.insert("general.architecture", "mamba9")));
    let inspection = Model::builder().inspect(file).unwrap();
    assert!(inspection.memory().unwrap_err().to_string().contains("mamba9"));
    assert_eq!(
        (inspection.tensors().len(), inspection.tokenizer().unwrap().encode("hi")),
        (22, vec![73, 74])
    );
}

#[test]
fn only_the_automatic_choice_gives_a_reason() {
    let device =
        |backend| Model::builder().backend(backend).open(tiny_path("llama")).unwrap().device().clone();
    let automatic = device(BackendKind::Auto);
    assert!(automatic.to_string().contains(automatic.reason.as_ref().unwrap()));
    assert_eq!(device(BackendKind::Cpu).reason, None);
}
