//! Small vocabularies. In each, the token for byte `b` has id `b`.

use weftline_gguf::Metadata;
use weftline_tokenize::{Markers, Tokenizer};

pub const NORMAL: i32 = 1;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
pub const BYTE: i32 = 6;

/// GPT-2's alphabet of bytes.
pub fn spell(bytes: &[u8]) -> String {
    let spell_one = |&byte: &u8| match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7F..=0xA0 => code + 0xA2,
        0xAD => 0x143,
        code => code,
    };
    bytes.iter().map(spell_one).filter_map(char::from_u32).collect()
}

fn metadata(model: &str, bytes: impl Iterator<Item = (String, i32)>, more: &[(&str, i32)]) -> Metadata {
    let more = more.iter().map(|&(token, kind)| (token.to_owned(), kind));
    let (tokens, types): (Vec<String>, Vec<i32>) = bytes.chain(more).unzip();
    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.ggml.model", model);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata
}

pub fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

pub fn byte_level(pre: &str, more: &[(&str, i32)], merges: &[&str]) -> Metadata {
    let mut metadata = metadata("gpt2", (0..=255).map(|byte| (spell(&[byte]), NORMAL)), more);
    metadata.insert("tokenizer.ggml.pre", pre);
    metadata.insert("tokenizer.ggml.merges", strings(merges));
    metadata
}

/// A `llama` or `gemma4` vocabulary. Earlier tokens score higher.
pub fn space_marked(model: &str, more: &[(&str, i32)]) -> Metadata {
    let mut metadata = metadata(model, (0..=255).map(|byte| (format!("<0x{byte:02X}>"), BYTE)), more);
    let scores: Vec<f32> = (0..256 + more.len()).map(|id| -(id as f32)).collect();
    metadata.insert("tokenizer.ggml.scores", scores);
    metadata
}

pub fn normal(tokens: &str) -> Vec<(&str, i32)> {
    tokens.split(' ').map(|token| (token, NORMAL)).collect()
}

pub fn load(metadata: &Metadata) -> Tokenizer {
    Tokenizer::from_gguf(metadata).unwrap()
}

/// Each token's text, with `¦` between.
pub fn cut(tokenizer: &Tokenizer, text: &str, markers: Markers) -> String {
    let ids = tokenizer.encode_with(text, markers).ids;
    let pieces: Vec<_> = ids.iter().map(|&id| String::from_utf8_lossy(tokenizer.token_bytes(id))).collect();
    pieces.join("¦")
}
