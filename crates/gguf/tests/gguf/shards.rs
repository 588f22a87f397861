use std::path::{Path, PathBuf};

use futures_lite::future::block_on;
use weftline_gguf::{Gguf, Metadata, Source, shard_paths};

use crate::{assert_holds, assert_refused, tensors, write};

/// File `index` of three, with the key types that llama.cpp's splitter uses.
fn shard(index: usize, tensor: usize) -> Vec<u8> {
    let mut metadata = Metadata::new();
    metadata.insert("split.no", index as u16);
    metadata.insert("split.count", 3_u16);
    metadata.insert("split.tensors.count", 3_i32);
    if index == 0 {
        metadata.insert("general.name", "split");
    }
    write(&metadata, tensors().get(tensor..=tensor).unwrap_or_default())
}

fn save(folder: &Path) -> [PathBuf; 3] {
    std::array::from_fn(|index| {
        let path = folder.join(format!("my-model-{:05}-of-00003.gguf", index + 1));
        std::fs::write(&path, shard(index, index)).unwrap();
        path
    })
}

fn join(shards: &[(usize, usize)]) -> weftline_gguf::Result<Gguf> {
    let source = |&(index, tensor)| Box::new(shard(index, tensor)) as Box<dyn Source>;
    block_on(Gguf::from_sources(shards.iter().map(source).collect()))
}

#[test]
fn any_shard_opens_the_whole_model() {
    let folder = tempfile::tempdir().unwrap();
    for path in save(folder.path()) {
        let file = Gguf::open(path).unwrap();
        assert_eq!(file.metadata().require::<&str>("general.name").unwrap(), "split");
        assert_holds(&file, &tensors());
    }
    assert_holds(&join(&[(2, 2), (0, 0), (1, 1)]).unwrap(), &tensors());
}

#[test]
fn a_damaged_or_missing_shard_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, _] = save(folder.path());
    std::fs::write(&second, &shard(1, 1)[..200]).unwrap();
    assert_refused(Gguf::open(&first), "my-model-00002-of-00003.gguf: the file is cut short");
    std::fs::remove_file(second).unwrap();
    assert_refused(Gguf::open(&first), "my-model-00002-of-00003.gguf is missing");
}

#[test]
fn shards_must_belong_together() {
    assert_refused(join(&[]), "no file was given");
    assert_refused(join(&[(0, 0)]), "it has 3 files");
    assert_refused(join(&[(0, 0), (2, 1), (2, 2)]), "file 2 of 3 is not among them");
    assert_refused(join(&[(0, 0), (1, 0), (2, 2)]), "`a` appears twice");
    assert_refused(join(&[(0, 0), (1, 1), (2, 9)]), "should hold 3 tensors, but hold 2");
}

#[test]
fn other_names_are_single_files() {
    for name in
        ["m.gguf", "m-1-of-3.gguf", "m-00004-of-00003.gguf", "m-00000-of-00003.gguf", "best-of-00003.gguf"]
    {
        assert_eq!(shard_paths(Path::new(name)), [Path::new(name)]);
    }
}
