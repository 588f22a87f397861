//! A cache that the command of commit 905e44f wrote. It holds links, so these tests run on Unix.
//!
//! `o/r` is a checkpoint whose sentence-transformers files that command did not download, and `o/g` has two GGUF
//! files. The content of each file is its own name.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use weftline_hub::Hub;

use crate::mock::{Mock, assert_holds, resolve};

const CHECKPOINT: [&str; 5] =
    ["config.json", "tokenizer.json", "model.safetensors", "modules.json", "1_Pooling/config.json"];

/// Copies the cache, with its links, to where `mock.hub()` looks.
fn restore(mock: &Mock) -> PathBuf {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/cache-905e44f");
    let cache = mock.hub().cache().to_owned();
    assert!(Command::new("cp").arg("-RP").args([&fixture, &cache]).status().unwrap().success());
    cache
}

#[test]
fn its_models_are_listed_and_open_offline() {
    let mock = Mock::new(&[]);
    let hub = Hub::new(restore(&mock)).with_offline(true);
    let names: Vec<_> = hub.list().unwrap().into_iter().map(|model| model.name).collect();
    assert_eq!(names, ["o/g:Q4_K_M", "o/r"]);
    assert_holds(&resolve(&hub, "o/g").unwrap(), b"m-Q4_K_M.gguf");
    assert_holds(&resolve(&hub, "o/r").unwrap().join("model.safetensors"), b"model.safetensors");
}

#[test]
fn its_saved_file_list_spares_a_request() {
    let mock = Mock::new(&[]);
    restore(&mock);
    assert_holds(&resolve(&mock.hub(), "o/g").unwrap(), b"m-Q4_K_M.gguf");
    assert!(mock.state().requests.is_empty());
}

#[test]
fn its_checkpoint_downloads_only_the_sentence_transformers_files() {
    let mock = Mock::new(&[]);
    restore(&mock);
    mock.state().files = CHECKPOINT.iter().map(|&name| (name.into(), name.into())).collect();
    mock.state().commit = Some(fs::read_to_string(mock.folder().join("refs/main")).unwrap());
    let folder = resolve(&mock.hub(), "o/r").unwrap();
    for name in CHECKPOINT {
        assert_holds(&folder.join(name), name.as_bytes());
    }
    assert_eq!(mock.ranges().len(), 2);
}
