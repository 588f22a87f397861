//! Times the tokenizer: loading, encoding and streaming decode.

use std::collections::BTreeMap;
use std::hint::black_box;

use criterion::{Criterion, Throughput};
use weftline_gguf::{Gguf, Metadata};
use weftline_tokenize::Tokenizer;

const PROSE: &str = include_str!("../../../LICENSE-APACHE");
const CODE: &str = include_str!("kernels.rs");

/// A byte-level vocabulary in which the first six letters of every word of the texts merge from the left.
fn made_up() -> Metadata {
    let mut merges = BTreeMap::new();
    for word in [PROSE, CODE].concat().split(|c: char| !c.is_ascii_alphabetic()) {
        for start in ["", "Ġ"] {
            for end in (1..=word.len().min(6)).filter(|&end| end > 1 || !start.is_empty()) {
                let merge = format!("{start}{} {}", &word[..end - 1], &word[end - 1..end]);
                merges.insert((end, merge.replace(' ', "")), merge);
            }
        }
    }
    let bytes = ('!'..='~').chain(['Ġ', 'Ċ']).map(String::from);
    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "qwen2");
    metadata.insert(
        "tokenizer.ggml.tokens",
        bytes.chain(merges.keys().map(|key| key.1.clone())).collect::<Vec<_>>(),
    );
    metadata.insert("tokenizer.ggml.merges", merges.into_values().collect::<Vec<_>>());
    metadata
}

pub fn bench(criterion: &mut Criterion) {
    let metadata = match std::env::var_os("WEFTLINE_BENCH_VOCABULARY") {
        Some(path) => Gguf::open(path).expect("the variable names a GGUF file").metadata().clone(),
        None => made_up(),
    };
    let load = || Tokenizer::from_gguf(&metadata).expect("the vocabulary is supported");
    let tokenizer = load();
    let mut group = criterion.benchmark_group("tokenizer");
    group.bench_function("load", |bencher| bencher.iter(load));
    for (name, text) in [("prose", PROSE), ("code", CODE)] {
        let ids = tokenizer.encode(text);
        assert_eq!(tokenizer.decode(&ids), text);
        group.throughput(Throughput::BytesDecimal(text.len() as u64));
        group.bench_function(format!("encode/{name}"), |bencher| {
            bencher.iter(|| tokenizer.encode(black_box(text)))
        });
        group.bench_function(format!("stream/{name}"), |bencher| {
            bencher.iter(|| {
                let mut decoder = tokenizer.decoder();
                ids.iter().map(|&id| decoder.push(id)).collect::<String>()
            });
        });
    }
}
