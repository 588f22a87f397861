//! A byte-level BPE vocabulary of any size.

use weftline_gguf::Metadata;

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const BOS: u32 = 256;
const EOS: u32 = 257;

/// The tokenizer's metadata. The vocabulary has the 256 bytes, two special tokens, the result of the one merge, and
/// then made-up words.
pub fn metadata(size: u32) -> Metadata {
    // GPT-2 represents each byte that has no glyph by the next free character from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let byte_token = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => Some(char::from(byte).to_string()),
        _ => stand_ins.next().map(String::from),
    };
    let named = ["<|im_start|>", "<|im_end|>", "th"].map(String::from);
    let words = (0_u32..).map(|index| format!("\u{120}w{index}"));
    let tokens: Vec<_> =
        (0..=u8::MAX).filter_map(byte_token).chain(named).chain(words).take(size as usize).collect();
    let types: Vec<_> = (0..size).map(|id| if matches!(id, BOS | EOS) { CONTROL } else { NORMAL }).collect();

    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "gpt-2");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.merges", vec![String::from("t h")]);
    metadata.insert("tokenizer.ggml.bos_token_id", BOS);
    metadata.insert("tokenizer.ggml.eos_token_id", EOS);
    metadata
}
