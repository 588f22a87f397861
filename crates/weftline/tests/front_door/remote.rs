//! Models on a loopback server.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use weftline::hub::Hub;
use weftline::{Error, LoadProgress, Model};

use crate::support::{Frail, edited_llama, greedy, on_reference, tiny_path};

const FILE_BYTES: usize = 8 << 20;

fn llama_as(architecture: &str) -> Vec<u8> {
    edited_llama(|metadata| drop(metadata.insert("general.architecture", architecture)))
}

/// Serves `file`, padded to [`FILE_BYTES`].
fn serve(mut file: Vec<u8>) -> (String, Arc<AtomicUsize>) {
    file.resize(FILE_BYTES, 0);
    weftline_testkit::serve(file)
}

#[test]
fn a_remote_model_is_inspected_from_its_header_then_downloaded_once() {
    let ((url, sent), cache) = (serve(llama_as("llama")), tempfile::tempdir().unwrap());
    let builder = || on_reference().hub(Hub::new(cache.path()));
    assert!(matches!(builder().offline(true).open(&url), Err(Error::Hub(_))));
    assert_eq!(sent.load(Ordering::Relaxed), 0);

    let inspection = builder().inspect(&url).unwrap();
    assert_eq!(
        (inspection.download_bytes(), inspection.memory().unwrap().context),
        (Some(FILE_BYTES as u64), 256)
    );
    assert!(sent.load(Ordering::Relaxed) < FILE_BYTES / 4);

    let (sender, reports) = mpsc::channel();
    let model = builder().on_progress(move |progress| sender.send(progress).unwrap()).open(&url).unwrap();
    assert!(
        reports
            .iter()
            .any(|report| matches!(report, LoadProgress::Download { done, .. } if done == FILE_BYTES as u64))
    );

    let cached = builder().offline(true).open(&url).unwrap();
    let reply = |model: &Model| greedy(model.complete("hi"), 5).run().unwrap().ids;
    assert_eq!(reply(&cached), reply(&model));
    assert_eq!(builder().inspect(&url).unwrap().download_bytes(), None);
}

#[test]
fn a_model_that_could_not_run_is_refused_before_the_download() {
    let cache = tempfile::tempdir().unwrap();
    let cramped = Model::builder().custom_backend(Frail::new(Some(1000), 0));
    // In the table, a matrix's type follows its name, its rank and two dimensions.
    let (mut odd_type, name) = (llama_as("llama"), b"blk.0.ffn_up.weight");
    let at = odd_type.windows(name.len()).position(|window| window == name).unwrap();
    odd_type[at + name.len() + 20] = 16;
    let cases = [
        (llama_as("mamba9"), on_reference(), "mamba9"),
        (odd_type, on_reference(), "IQ2_XXS"),
        (b"<!DOCTYPE html><html>Sign in</html>".to_vec(), on_reference(), "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), on_reference(), "Git LFS"),
        (llama_as("llama"), cramped, "MB free"),
    ];
    for (file, builder, cause) in cases {
        let (url, sent) = serve(file);
        let error = builder.hub(Hub::new(cache.path())).open(&url).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(sent.load(Ordering::Relaxed) < FILE_BYTES / 4);
    }
}

#[test]
fn a_remote_draft_is_downloaded_and_a_bad_draft_stops_the_models_download() {
    let ((url, sent), cache) = (serve(llama_as("llama")), tempfile::tempdir().unwrap());
    let builder = || on_reference().hub(Hub::new(cache.path()));
    assert!(builder().draft_model(llama_as("mamba9")).open(&url).unwrap_err().to_string().contains("mamba9"));
    assert!(sent.load(Ordering::Relaxed) < FILE_BYTES / 4);

    let to_download = || builder().draft_model(&url).inspect(tiny_path("llama")).unwrap().download_bytes();
    assert_eq!(to_download(), Some(FILE_BYTES as u64));
    builder().draft_model(&url).open(tiny_path("llama")).unwrap();
    assert_eq!(to_download(), None);
}
