//! Tokenizers at and beyond each limit stay within the memory cap.

use serde_json::{Value, json};
use weftline_gguf::Metadata;
use weftline_testkit::{assert_refused, capped};
use weftline_tokenize::{Markers, Result, Tokenizer, TokenizerFiles};

use crate::tokenizer_json::byte_level;
use crate::toy::{self, CONTROL, NORMAL};

fn with_tokens(tokens: Vec<String>, kind: i32) -> Result<Tokenizer> {
    let mut metadata = toy::space_marked("llama", &[]);
    metadata.insert("general.architecture", "phi3");
    metadata.insert("tokenizer.ggml.token_type", vec![kind; tokens.len()]);
    metadata.insert("tokenizer.ggml.scores", vec![0f32; tokens.len()]);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    Tokenizer::from_gguf(&metadata)
}

fn with_patterns(patterns: &[&str]) -> Result<Tokenizer> {
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"});
    let last = json!({"type": "ByteLevel", "use_regex": false});
    let mut file = byte_level();
    file["pre_tokenizer"]["pretokenizers"] = patterns.iter().map(split).chain([last]).collect::<Value>();
    Tokenizer::from_files(&TokenizerFiles::new(&file.to_string()))
}

#[test]
fn what_is_beyond_a_limit_is_refused() {
    let long = |count: usize| (0..count).map(|index| format!("{index:<8192}")).collect();
    assert_refused("2097153 tokens", || with_tokens(vec![String::new(); (1 << 21) + 1], NORMAL));
    assert_refused("8193 bytes in one token", || with_tokens(vec!["a".repeat(8193)], NORMAL));
    assert_refused("bytes in all tokens", || with_tokens(long(4097), NORMAL));
    assert_refused("bytes in added tokens", || with_tokens(long(513), CONTROL));
    let merges = toy::byte_level("gpt-2", &[], &vec![""; (1 << 21) + 1]);
    assert_refused("2097153 merges", || Tokenizer::from_gguf(&merges));
    assert_refused("17 patterns", || with_patterns(&["a"; 17]));
    assert_refused("bytes in all patterns", || with_patterns(&[&"a".repeat(8193)]));
    let file = byte_level().to_string();
    assert_refused("16777216 tokens", || {
        TokenizerFiles::new(&file).write_gguf(1 << 24, &mut Metadata::new())
    });
}

#[test]
fn many_equal_special_tokens_cost_no_more_than_their_number() {
    let tokenizer = capped(|| with_tokens(vec!["<a>".into(); 1 << 19], CONTROL)).unwrap();
    assert_eq!(tokenizer.special_token_id("<a>"), Some(0));
}

#[test]
fn json_is_counted_before_it_is_parsed() {
    let file = |objects: usize, numbers: usize| {
        let chain = format!("{}0{},", r#"{"a":"#.repeat(100), "}".repeat(100));
        let objects = chain.repeat(objects / 100);
        let numbers = "0,".repeat(numbers);
        let model = r#""model": {"vocab": {}, "merges": []}"#;
        format!(r#"{{"normalizer": [{objects} {numbers} "\\\"[,"], {model}}}"#)
    };
    let load = |text: String| Tokenizer::from_files(&TokenizerFiles::new(&text));
    assert_refused("uses the normalizer", || load(file(999_900, 2_990_000)));
    assert_refused("1000000 lists and objects", || load(file(1_000_000, 0)));
    assert_refused("4000000 values", || load(file(0, 4_000_000)));
    assert_refused("recursion limit", || load(format!(r#"{{"normalizer": {}"#, "[".repeat(100_000))));

    let marked = format!("\u{feff}{}", byte_level());
    let config = file(0, 100_000);
    Tokenizer::from_files(&TokenizerFiles::new(&marked)).unwrap();
    let files = TokenizerFiles::new(&marked).model_config(&*config);
    assert_refused("config.json is not valid: it is over the limit", || Tokenizer::from_files(&files));
}

#[test]
fn a_pattern_that_could_backtrack_is_refused() {
    for pattern in [r"(a*)*(?=b)", r"(?<!a)b", r"(a)\1", r"a\b", r"(?>a)", r"a?+b", r"\p{N}{1,3}+", "^a"] {
        assert_refused("looks around or back", || with_patterns(&[pattern]));
    }
    for pattern in [r"[()*+^?=]+", r"\p{L}+|\++", r"(?i:a)+?|\s+(?!\S)|\s", r"\(?=\s+$"] {
        with_patterns(&[pattern]).unwrap();
    }
}

#[test]
fn a_text_far_past_a_token_limit_is_known_without_encoding_it() {
    let pieces = toy::normal("a aa aaaa");
    let tokenizers =
        [toy::byte_level("qwen2", &pieces[1..], &["a a", "aa aa"]), toy::space_marked("llama", &pieces)];
    for tokenizer in tokenizers.map(|metadata| toy::load(&metadata)) {
        for unit in ["a", " ", "é", "🦉", "a word. "] {
            // Encoding this much would pass the memory cap.
            let huge = unit.repeat((64 << 20) / unit.len());
            assert!(capped(|| tokenizer.surely_exceeds(&huge, 8192)), "{unit}");
        }
    }
}

#[test]
fn a_text_that_just_fits_a_token_limit_does_not_exceed_it() {
    let tokens = [("aa", NORMAL), ("aaaa", NORMAL), ("aaaaaaaa", NORMAL), ("<|im_start|>", CONTROL)];
    let tokenizer = toy::load(&toy::byte_level("gpt-2", &tokens, &["a a", "aa aa", "aaaa aaaa"]));
    for unit in ["a", "aaaaaaaaaaaaaaaaaaaaaaaa ", "<|im_start|>"] {
        let text = format!("é{}", unit.repeat(60_000 / unit.len()));
        let count = tokenizer.encode_with(&text, Markers::Anywhere).ids.len();
        assert!(!tokenizer.surely_exceeds(&text, count), "{unit}");
        assert!(tokenizer.surely_exceeds(&text, count * 3 / 4), "{unit}");
    }
}
