//! Parsing model references as paths, URLs and repositories.

use std::path::Path;

use weftline_hub::{Error, Reference};

use crate::mock::{Mock, reference, resolve};

#[test]
fn repositories_and_their_pages() {
    for (text, meaning) in [
        ("o/r", "o/r"),
        ("Qwen/Qwen3.5-4B:q4_k_m", "Qwen/Qwen3.5-4B:q4_k_m"),
        ("hf.co/o/r.gguf", "o/r.gguf"),
        ("hf.co/src/r", "src/r"),
        ("huggingface.co/o/r:Q8_0", "o/r:Q8_0"),
        ("https://huggingface.co/o/r/tree/main/", "o/r"),
        ("https://huggingface.co/o/r/blob/main/model.safetensors", "o/r"),
        ("https://huggingface.co/o/r/resolve/main/a/b%20c.gguf?download=true", "o/r:a/b c.gguf"),
        ("https://files.test/a b.gguf#top", "https://files.test/a%20b.gguf"),
    ] {
        let parsed = reference(text);
        assert_eq!((parsed.to_string().as_str(), parsed.local_path()), (meaning, None));
    }
}

#[test]
fn a_mistyped_path_is_a_missing_file() {
    // `src` is a folder where tests run.
    let paths =
        ["m.gguf", "model", "models/m.GGUF", "./a/b", "../a", "/a/b", "~/a", "a/b/c", "src/typo", "a/b/"];
    for text in paths.into_iter().chain([r"C:\models\m", "C:/m", "my models/é", "a/model.safetensors"]) {
        let error = Reference::parse(text).unwrap_err();
        assert!(matches!(&error, Error::MissingPath { path } if path == Path::new(text)), "{text}: {error}");
    }
}

#[test]
fn malformed_references_are_refused() {
    let pages = ["hf.co/o", "hf.co/../r", "hf.co/o/a--b", "hf.co/o/r/resolve/..%2F..%2Fx/m.gguf"];
    for text in pages.into_iter().chain(["", "o/r:", "ftp://files.test/m.gguf", "https://"]) {
        assert!(matches!(Reference::parse(text), Err(Error::InvalidReference { .. })), "{text}");
    }
}

#[test]
fn a_path_that_exists_wins_and_is_never_removed() {
    let mock = Mock::new(&[]);
    assert_eq!(resolve(&mock.hub(), "src/lib.rs").unwrap(), Path::new("src/lib.rs"));
    let file = mock.home.path().join("mój model.gguf");
    std::fs::write(&file, "x").unwrap();
    assert!(matches!(mock.hub().remove(&Reference::parse(&file).unwrap()), Err(Error::NotCached { .. })));
    assert!(file.exists() && mock.state().requests.is_empty());
}
