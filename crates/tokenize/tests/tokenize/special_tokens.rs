//! Special tokens, BOS and EOS.

use proptest::prelude::*;
use weftline_gguf::Metadata;
use weftline_tokenize::{Markers, TokenKind};

use crate::toy::{self, CONTROL, NORMAL, USER_DEFINED, cut};

const BOS: u32 = 256;
const END_OF_TURN: u32 = 257;
const EOS: u32 = 258;

fn chat_vocabulary() -> Metadata {
    let tokens = [
        ("<s>", CONTROL),
        ("<|im_end|>", CONTROL),
        ("<stop>", CONTROL),
        ("</think>", USER_DEFINED),
        ("née", USER_DEFINED),
        ("hi", NORMAL),
    ];
    let mut metadata = toy::byte_level("gpt-2", &tokens, &["h i"]);
    metadata.insert("tokenizer.ggml.bos_token_id", BOS);
    metadata.insert("tokenizer.ggml.eos_token_id", EOS);
    metadata
}

#[test]
fn plain_text_gives_neither_kind_of_special_token_but_does_give_added_words() {
    let tokenizer = toy::load(&chat_vocabulary());
    let text = "<s>née</think>";
    assert_eq!(cut(&tokenizer, text, Markers::Nowhere), "<¦s¦>¦née¦<¦/¦t¦hi¦n¦k¦>");
    assert_eq!(cut(&tokenizer, text, Markers::Anywhere), "<s>¦née¦</think>");
    assert_eq!(tokenizer.special_token_id("</think>"), Some(259));
    assert_eq!(tokenizer.special_token_id("</think>!"), None);
}

#[test]
fn neither_merges_nor_whole_pieces_reach_a_special_token() {
    let tokens = [("<|", NORMAL), ("<|>", CONTROL)];
    for pre in ["gpt-2", "llama-bpe"] {
        let tokenizer = toy::load(&toy::byte_level(pre, &tokens, &["< |", "<| >"]));
        assert_eq!(cut(&tokenizer, "<|>", Markers::Nowhere), "<|¦>");
    }
    let tokenizer = toy::load(&toy::space_marked("llama", &tokens));
    assert!(!tokenizer.encode("<|>").contains(&257));
}

#[test]
fn a_special_token_counts_only_wholly_inside_a_range_and_edges_do_not_cut() {
    let tokenizer = toy::load(&chat_vocabulary());
    let ranges = [9..99, 0..4, 5..7, 0..3];
    assert_eq!(cut(&tokenizer, "<s>hi<s>x<s>", Markers::Within(&ranges)), "<s>¦hi¦<¦s¦>¦x¦<s>");
}

#[test]
fn a_prompt_has_at_most_one_bos() {
    for adds in [false, true] {
        let mut metadata = chat_vocabulary();
        metadata.insert("tokenizer.ggml.add_bos_token", adds);
        let tokenizer = toy::load(&metadata);
        assert_eq!(tokenizer.with_bos(vec![BOS, 7]), [BOS, 7]);
        assert_eq!(tokenizer.with_bos(vec![BOS, BOS, 7]), [BOS, 7]);
        assert_eq!(tokenizer.with_bos(vec![7]), if adds { vec![BOS, 7] } else { vec![7] });
    }
}

#[test]
fn an_end_of_turn_that_is_not_the_eos_ends_the_reply() {
    let mut metadata = chat_vocabulary();
    metadata.insert("tokenizer.ggml.eom_token_id", 9u32);
    metadata.insert("tokenizer.ggml.suppress_tokens", vec![5i32, 9999]);
    let tokenizer = toy::load(&metadata);
    assert_eq!(tokenizer.eos_ids(), [9, END_OF_TURN, EOS]);
    assert_eq!(tokenizer.suppressed_ids(), [5]);

    let script = [tokenizer.encode("hi"), vec![END_OF_TURN], tokenizer.encode("more")].concat();
    let reply: Vec<u32> = script.into_iter().take_while(|&id| !tokenizer.is_eos(id)).collect();
    assert_eq!(tokenizer.decode(&reply), "hi");
}

#[test]
fn an_end_of_turn_stored_as_a_normal_token_is_still_special() {
    let tokenizer = toy::load(&toy::space_marked("llama", &toy::normal("<end_of_turn>")));
    assert_eq!(tokenizer.token_kind(256), TokenKind::HiddenSpecial);
    assert!(tokenizer.is_eos(256));
}

#[test]
fn the_tokens_that_end_generation_in_llama_cpp_end_a_reply() {
    let tokens = [
        ("<|fim_pad|>", CONTROL),
        ("<|repo_name|>", USER_DEFINED),
        ("<|file_sep|>", NORMAL),
        ("<reponame>", CONTROL),
        ("[EOT]", CONTROL),
        ("<|end|>", CONTROL),
        ("<|fim_prefix|>", CONTROL),
        ("[PAD]", NORMAL),
    ];
    let mut metadata = toy::byte_level("gpt-2", &tokens, &[]);
    assert_eq!(toy::load(&metadata).eos_ids(), [256, 257, 258, 259, 260, 261]);

    metadata.insert("tokenizer.ggml.fim_sep_token_id", 7u32);
    metadata.insert("tokenizer.ggml.eos_token_ids", vec![8i32, -1, 9999]);
    assert_eq!(toy::load(&metadata).eos_ids()[..3], [7, 8, 256]);

    let harmony = ["<|end|>", "<|return|>", "<|call|>"].map(|token| (token, CONTROL));
    assert_eq!(toy::load(&toy::byte_level("gpt-2", &harmony, &[])).eos_ids(), [257, 258]);
}

proptest! {
    #[test]
    fn offsets_can_be_sliced_after_composing(text in "[e \u{301}\u{323}\u{958}\u{1112}\u{1161}\u{212B}]{0,8}") {
        let encoding = toy::load(&toy::byte_level("qwen35", &[], &[])).encode_with(&text, Markers::Nowhere);
        prop_assert!(encoding.offsets.iter().all(|range| text.get(range.clone()).is_some()));
        prop_assert_eq!(encoding.offsets.last().map_or(0, |range| range.end), text.len());
    }

    #[test]
    fn offsets_cover_the_text_in_order(text in "(<s>|</think>|née|hi|[ \n<é🦉]|\\PC){0,20}") {
        let tokenizer = toy::load(&chat_vocabulary());
        let encoding = tokenizer.encode_with(&text, Markers::Anywhere);
        let mut at = 0;
        for (&id, range) in encoding.ids.iter().zip(encoding.offsets) {
            let end = at + tokenizer.token_bytes(id).len();
            prop_assert_eq!(tokenizer.token_bytes(id), &text.as_bytes()[at..end]);
            prop_assert_eq!(range, text.floor_char_boundary(at)..text.ceil_char_boundary(end));
            at = end;
        }
        prop_assert_eq!(at, text.len());
    }
}
