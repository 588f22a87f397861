//! `tokenizer.json` and its conversion to GGUF metadata.

use serde_json::{Map, Value, json};
use weftline_gguf::Metadata;
use weftline_tokenize::{Markers, TokenKind, Tokenizer, TokenizerFiles};

use crate::toy::{self, cut};

fn vocab(bytes: impl Fn(u8) -> String, more: &[&str]) -> Map<String, Value> {
    (0..=255).map(bytes).chain(toy::strings(more)).zip((0..).map(Value::from)).collect()
}

pub fn byte_level() -> Value {
    json!({
        "added_tokens": [
            {"id": 258, "content": "<s>", "special": true},
            {"id": 259, "content": "<stop>", "special": true, "lstrip": true, "rstrip": true},
            {"id": 260, "content": "<think>"},
            {"id": 262, "content": "<|fim|>"},
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Digits", "individual_digits": true},
            {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        ]},
        "post_processor": {"type": "Sequence", "processors": [
            {"type": "ByteLevel"},
            {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
        ]},
        "model": {"type": "BPE", "vocab": vocab(|byte| toy::spell(&[byte]), &["12", "Ġa"]), "merges": ["1 2", ["Ġ", "a"]]},
    })
}

pub fn sentencepiece(normalizer: Value, pre_tokenizer: Value) -> String {
    let vocab = vocab(|byte| format!("<0x{byte:02X}>"), &["▁", "a", "b", "▁a", "ab"]);
    let file = json!({
        "added_tokens": [{"id": 261, "content": "<s>", "special": true}],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": ["a b", "▁ a"]},
    });
    file.to_string()
}

fn export(files: &TokenizerFiles, vocab_size: usize) -> weftline_tokenize::Result<Metadata> {
    let mut metadata = Metadata::new();
    files.write_gguf(vocab_size, &mut metadata).map(|()| metadata)
}

#[test]
fn a_tokenizer_json_and_its_gguf_agree() {
    let file = byte_level().to_string();
    let files = TokenizerFiles::new(&file)
        .tokenizer_config(r#"{"eos_token": {"content": "<stop>"}}"#)
        .generation_config(r#"{"eos_token_id": [259, 262], "suppress_tokens": [3]}"#);
    let metadata = export(&files, 270).unwrap();
    assert_eq!(metadata.require::<&str>("tokenizer.ggml.pre").unwrap(), "smollm");
    assert_eq!(toy::load(&metadata).vocab_size(), 270);

    for tokenizer in [Tokenizer::from_files(&files).unwrap(), toy::load(&metadata)] {
        assert_eq!(cut(&tokenizer, "12 a<think>", Markers::Anywhere), "1¦2¦ a¦<think>");
        assert_eq!(tokenizer.with_bos(vec![]), [258]);
        assert_eq!(tokenizer.eos_ids(), [259, 262]);
        assert_eq!(tokenizer.suppressed_ids(), [3]);
        let kinds = [260, 261, 262].map(|id| tokenizer.token_kind(id));
        assert_eq!(kinds, [TokenKind::VisibleSpecial, TokenKind::Unused, TokenKind::HiddenSpecial]);
    }
    assert!(export(&files, 257).unwrap_err().to_string().contains("vocab_size is 257"));
}

#[test]
fn the_config_decides_bos_and_added_tokens_strip() {
    let file = byte_level().to_string();
    let files = TokenizerFiles::new(&file).tokenizer_config(r#"{"add_bos_token": false}"#);
    let tokenizer = Tokenizer::from_files(&files).unwrap();
    assert_eq!((tokenizer.bos(), tokenizer.adds_bos()), (Some(258), false));
    for tokenizer in [tokenizer, toy::load(&export(&files, 270).unwrap())] {
        assert_eq!(cut(&tokenizer, "a <stop> <stop>\nb", Markers::Anywhere), "a¦<stop>¦<stop>¦b");
    }
}

#[test]
fn what_a_tokenizer_appends_is_kept_apart_from_prompts() {
    let appending = |names: &[&str]| {
        let mut file = byte_level();
        let template = file["post_processor"]["processors"][1]["single"].as_array_mut().unwrap();
        template.extend(names.iter().map(|name| json!({"SpecialToken": {"id": name}})));
        file.to_string()
    };
    let cases = [
        (appending(&[]), false, vec![258, 97]),
        (appending(&[]), true, vec![258, 97, 259]),
        (appending(&["<stop>"]), true, vec![258, 97, 259]),
        // Qwen3-Embedding appends another token than its EOS.
        (appending(&["<|fim|>"]), false, vec![258, 97, 262]),
    ];
    for (file, add_eos_token, expected) in cases {
        let config = json!({"eos_token": "<stop>", "add_eos_token": add_eos_token}).to_string();
        let files = TokenizerFiles::new(&file).tokenizer_config(&*config);
        for tokenizer in [Tokenizer::from_files(&files).unwrap(), toy::load(&export(&files, 270).unwrap())] {
            let prompt = tokenizer.with_bos(tokenizer.encode("a"));
            assert_eq!(prompt, [258, 97]);
            assert_eq!(tokenizer.with_eos(prompt), expected);
            assert!(tokenizer.is_eos(259));
        }
    }

    let file = appending(&["<|fim|>", "<stop>"]);
    let files = TokenizerFiles::new(&file);
    assert_eq!(Tokenizer::from_files(&files).unwrap().with_eos(vec![97]), [97, 262, 259]);
    assert!(export(&files, 270).unwrap_err().to_string().contains("several tokens appended"));
}

#[test]
fn each_way_of_prefixing_a_space() {
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let legacy = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]});
    let metaspace =
        |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let cases = [
        (sentencepiece(legacy, Value::Null), " ¦ab¦<s>¦ a¦<s>¦ ¦ a"),
        (sentencepiece(Value::Null, metaspace("always")), " ¦ab¦<s>¦ a¦<s>¦ a"),
        (sentencepiece(Value::Null, metaspace("first")), " ¦ab¦<s>¦a¦<s>¦ a"),
        (sentencepiece(replace, Value::Null), "ab¦<s>¦a¦<s>¦ a"),
    ];
    for (file, expected) in cases {
        let files = TokenizerFiles::new(&file);
        let tokenizer = Tokenizer::from_files(&files).unwrap();
        assert_eq!(cut(&tokenizer, "ab<s>a<s> a", Markers::Anywhere), expected);
        let converted = toy::load(&export(&files, 262).unwrap());
        assert_eq!(cut(&converted, "ab<s>a<s> a", Markers::Anywhere), expected);
        assert_eq!(converted.encode(" ab aé"), tokenizer.encode(" ab aé"));
    }
}

#[test]
fn a_split_with_no_gguf_name_runs_but_does_not_convert() {
    let mut file = byte_level();
    file["pre_tokenizer"]["pretokenizers"][0] =
        json!({"type": "Split", "pattern": {"Regex": "a+"}, "behavior": "Isolated"});
    let file = file.to_string();
    let files = TokenizerFiles::new(&file);
    assert_eq!(cut(&Tokenizer::from_files(&files).unwrap(), "12 a", Markers::Nowhere), "12¦ ¦a");
    assert!(export(&files, 263).unwrap_err().to_string().contains("\"a+\""));
}

#[test]
fn another_spelling_of_llama_3s_pattern_converts() {
    let pattern = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s";
    let mut file = byte_level();
    file["model"]["ignore_merges"] = true.into();
    file["pre_tokenizer"]["pretokenizers"] = json!([
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
        {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
    ]);
    let metadata = export(&TokenizerFiles::new(&file.to_string()), 263).unwrap();
    assert_eq!(metadata.require::<&str>("tokenizer.ggml.pre").unwrap(), "llama-bpe");
}

#[test]
fn unsupported_parts_are_refused_by_name() {
    let cases = [
        ("normalizer", json!({"type": "Lowercase"}), "Lowercase"),
        ("pre_tokenizer", json!({"type": "Whitespace"}), "Whitespace"),
        ("pre_tokenizer", json!({"type": "ByteLevel", "add_prefix_space": true}), "add_prefix_space"),
        ("model", json!({"type": "Unigram", "vocab": [["a", 0.0]]}), "`Unigram`"),
        ("model", json!({"vocab": {"a": 4_000_000_000u32}, "merges": []}), "4000000000"),
        ("added_tokens", json!("none"), "tokenizer.json is not valid"),
    ];
    for (key, value, expected) in cases {
        let mut file = byte_level();
        file[key] = value;
        let message = Tokenizer::from_files(&TokenizerFiles::new(&file.to_string())).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
