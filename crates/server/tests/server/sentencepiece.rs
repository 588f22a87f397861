//! A tokenizer that puts BOS and a space before a text must not show either in an echo or in a suffix.

use std::fs;

use serde_json::{Map, Value, json};

use crate::infill::{complete, serve};
use crate::rig::{Rig, write_model_with};

const BOS: u32 = 0;
const PREFIX: u32 = 2;
const SUFFIX: u32 = 3;
const MIDDLE: u32 = 4;
const SPACE: u32 = 5;
const A: u32 = 6;
const B: u32 = 7;

fn rig() -> Rig {
    let special_tokens = ["<s>", "<|endoftext|>", "▁<PRE>", "▁<SUF>", "▁<MID>"];
    let mut names = Vec::from(special_tokens.map(str::to_owned));
    names.extend(["▁", "a", "b"].map(str::to_owned));
    names.extend((0..=255).map(|byte| format!("<0x{byte:02X}>")));
    let vocab: Map<String, Value> = names.into_iter().zip((0..).map(|id: u32| id.into())).collect();
    let added = special_tokens.map(|name| json!({"id": vocab[name], "content": name, "special": true}));
    let single = json!([{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]);
    let tokenizer = json!({
        "added_tokens": added,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "single": single},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": []},
    });
    let folder = tempfile::tempdir().unwrap();
    write_model_with(folder.path(), &[]);
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    serve(folder.path()).0
}

#[test]
fn a_suffix_gets_no_space() {
    let rig = rig();
    let found = complete(&rig, json!({"prompt": "a", "suffix": "b"}));
    assert_eq!(found, complete(&rig, json!({"prompt": [BOS, PREFIX, SPACE, A, SUFFIX, B, MIDDLE]})));
}

#[test]
fn an_added_bos_is_read_but_not_echoed() {
    let rig = rig();
    let score = |prompt: Value| {
        let request = json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0});
        let mut choice = rig.ask("POST /v1/completions", &request).json()["choices"][0].take();
        assert_eq!(choice["text"], "ab");
        choice["logprobs"].take()
    };
    let of_text = score(json!("ab"));
    let of_ids = score(json!([BOS, SPACE, A, B]));
    assert_eq!(of_text["tokens"], json!([" ", "a", "b"]));
    assert_eq!(
        of_text["token_logprobs"],
        json!([null, of_ids["token_logprobs"][2], of_ids["token_logprobs"][3]])
    );
    assert_eq!(of_text["text_offset"], json!([0, 0, 1]));
    assert_eq!(of_ids["text_offset"], json!([0, 0, 0, 1]));
}

#[test]
fn detokenizing_drops_only_the_space_that_encoding_adds() {
    let rig = rig();
    let text = |ids: &[u32]| rig.ask("POST /detokenize", &json!({"tokens": ids})).json()["prompt"].take();
    assert_eq!(text(&[SPACE, A, SPACE, B]), "a b");
    assert_eq!(text(&[SPACE, SPACE, A]), " a");
    assert_eq!(text(&[BOS, A]), "<s>a");
    assert_eq!(rig.ask("POST /detokenize", &json!({"tokens": [9999]})).failure(), "400 invalid_value");
}
