//! A damaged tokenizer is refused, or else works on any text.

use serde_json::{Value, json};
use tokenizers::utils::SysRegex;
use weftline_gguf::{Array, Metadata, Value as Key};
use weftline_testkit::mutate::{self, pick};
use weftline_testkit::{Rng, fuzz};
use weftline_tokenize::{Markers, TokenKind, Tokenizer, TokenizerFiles};

use crate::tokenizer_json::{byte_level, sentencepiece};
use crate::toy::{self, CONTROL, NORMAL, USER_DEFINED};

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "<s>", "<stop>", "<think>", "<turn|>", "<0x41>", "ab", "a b", "▁a", " ", "▁", "type", "NFC", "Split",
    "ByteLevel", "Metaspace", "Digits", "ignore_merges", "byte_fallback", "lstrip", "rstrip", "special",
    "gpt2", "llama", "gemma4", "qwen2", "llama-bpe",
];

fn exercise(random: &mut Rng, tokenizer: &Tokenizer) {
    let mut text = "ab <s> a<stop>  12<think>e\u{301}\n\n🦉 A".to_owned();
    for _ in 0..random.u8(..6) {
        mutate::text(random, &mut text, WORDS);
    }
    let spans = [(); 2].map(|()| random.usize(..50)..random.usize(..50));
    for markers in [Markers::Nowhere, Markers::Anywhere, Markers::Within(&spans)] {
        let encoding = tokenizer.encode_with(&text, markers);
        assert!(encoding.offsets.iter().all(|range| text.get(range.clone()).is_some()));
        assert!(encoding.offsets.is_sorted_by_key(|range| range.start));
        let ids = tokenizer.with_bos(encoding.ids);
        let named = [&ids, tokenizer.eos_ids(), tokenizer.suppressed_ids()].concat();
        assert!(named.iter().all(|&id| (id as usize) < tokenizer.vocab_size()));
        tokenizer.decode(&ids);
    }
    assert!(tokenizer.encode(&text).iter().all(|&id| tokenizer.token_kind(id) == TokenKind::Text));
}

fn change(random: &mut Rng, value: &mut Key) {
    // The tokens after those for bytes are the ones with a part to play.
    let place = |random: &mut Rng, count: usize| {
        let back = *pick(random, &[8, count]);
        random.usize(count.saturating_sub(back)..count)
    };
    match value {
        _ if random.u8(..8) == 0 => {
            *value = pick(random, &[Key::from(0), "".into(), vec![-1].into()]).clone()
        }
        Key::String(text) => *text = pick(random, WORDS).to_string(),
        Key::Bool(flag) => *flag = !*flag,
        Key::U32(id) => *id = mutate::integer(random, (*id).into()) as u32,
        Key::Array(Array::String(items)) => {
            let at = place(random, items.len());
            let other = place(random, items.len());
            if random.bool() {
                mutate::text(random, &mut items[at], WORDS);
            } else {
                items[at] = items[other].clone();
            }
        }
        Key::Array(Array::I32(items)) => {
            let at = place(random, items.len());
            items[at] = random.i32(-1..8);
        }
        Key::Array(Array::F32(items)) => {
            let at = place(random, items.len());
            items[at] = *pick(random, &[f32::NAN, f32::INFINITY, -0.0]);
        }
        _ => {}
    }
}

#[test]
fn any_metadata_may_change() {
    let added = [("<s>", CONTROL), ("<stop>", CONTROL), ("<think>", USER_DEFINED), ("  ", USER_DEFINED)];
    let marked = [&toy::normal("▁ a b ab ▁a")[..], &added].concat();
    let mut seeds = [
        toy::byte_level("gpt-2", &[&[("ab", NORMAL)][..], &added].concat(), &["a b"]),
        toy::space_marked("llama", &marked),
        toy::space_marked("gemma4", &marked),
    ];
    for seed in &mut seeds {
        seed.insert("general.name", "Phi-3");
        seed.insert("tokenizer.ggml.merges", toy::strings(&["a b"]));
        seed.insert("tokenizer.ggml.bos_token_id", 257u32);
        seed.insert("tokenizer.ggml.eos_token_id", 258u32);
        seed.insert("tokenizer.ggml.suppress_tokens", vec![3]);
        seed.insert("tokenizer.ggml.normalizer.nfc", true);
    }
    fuzz(500, |random| {
        let mut keys: Vec<_> = pick(random, &seeds).clone().into_iter().collect();
        for _ in 0..random.u8(1..5) {
            let at = random.usize(..keys.len());
            if random.u8(..12) == 0 { drop(keys.remove(at)) } else { change(random, &mut keys[at].1) }
        }
        let mut metadata = Metadata::new();
        metadata.extend(keys);
        Tokenizer::from_gguf(&metadata).map(|tokenizer| exercise(random, &tokenizer)).is_ok()
    });
}

#[test]
fn any_value_of_the_tokenizer_files_may_change() {
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let metaspace =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let mut split = byte_level();
    split["normalizer"] = json!({"type": "NFC"});
    split["pre_tokenizer"]["pretokenizers"] = json!([
        {"type": "Split", "pattern": {"Regex": r"(?i:a)+| ?[0-9]{1,3}|\s+(?!\S)|\s+"}, "behavior": "Isolated"},
        {"type": "ByteLevel", "use_regex": false},
    ]);
    let marked = [sentencepiece(replace, Value::Null), sentencepiece(Value::Null, metaspace)];
    let [first, second] = marked.map(|text| serde_json::from_str(&text).unwrap());
    let seeds = [byte_level(), split, first, second];
    fuzz(1000, |random| {
        let mut folder = [
            pick(random, &seeds).clone(),
            json!({"bos_token": "<s>", "eos_token": {"content": "<stop>"}, "add_bos_token": true}),
            json!({"eos_token_id": [259, 261], "suppress_tokens": [3]}),
        ];
        for _ in 0..random.u8(1..4) {
            let file = *pick(random, &[0, 0, 0, 1, 2]);
            mutate::json(random, &mut folder[file], WORDS);
        }
        let [tokenizer, config, generation] = folder.map(|file| file.to_string());
        let files =
            TokenizerFiles::new(&tokenizer).tokenizer_config(&*config).generation_config(&*generation);
        let mut metadata = Metadata::new();
        if files.write_gguf(random.usize(258..266), &mut metadata).is_ok() {
            exercise(random, &toy::load(&metadata));
        }
        Tokenizer::from_files(&files).map(|tokenizer| exercise(random, &tokenizer)).is_ok()
    });
}

/// The library's backtracking matcher reads the same pattern, and is right on short texts.
#[test]
fn the_space_rule_cuts_where_its_lookahead_would() {
    let alphabet = [" ", " ", "\n", "\r", "\t", "\u{a0}", "a", "1", "."];
    for head in [r" ?\p{L}+| ?\p{N}+", r"[^\r\n\p{L}]?\p{L}+| ?\.+[\r\n]*|\s*[\r\n]+", r"\t +|a"] {
        let pattern = format!(r"{head}|\s+(?!\S)|\s+");
        let oracle = SysRegex::new(&pattern).unwrap();
        fuzz(100, |random| {
            let text: String = (0..random.u8(1..12)).map(|_| *pick(random, &alphabet)).collect();
            let mut cuts: Vec<_> = oracle.find_iter(&text).flat_map(|(start, end)| [start, end]).collect();
            cuts = [&[0], &cuts[..], &[text.len()]].concat();
            cuts.dedup();
            // Any part of the text is a token, so the tokens are the pieces.
            let parts = (1..=text.len()).flat_map(|length| text.as_bytes().windows(length));
            let bytes = text.bytes().map(|byte| toy::spell(&[byte]));
            let vocab: Value = bytes.chain(parts.map(toy::spell)).zip(0..).collect();
            let file = json!({
                "pre_tokenizer": {"pretokenizers": [
                    {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
                    {"type": "ByteLevel", "use_regex": false},
                ]},
                "model": {"vocab": vocab, "merges": [], "ignore_merges": true},
            });
            let tokenizer = Tokenizer::from_files(&TokenizerFiles::new(&file.to_string())).unwrap();
            let expected: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
            assert_eq!(tokenizer.encode_with(&text, Markers::Nowhere).offsets, expected, "{text:?}");
            expected.len() > 3
        });
    }
}
