//! Byte order marks and UTF-16 in text files, such as a configuration or a chat template that an editor saved.
//!
//! `encoding_rs` identifies the encoding here, and the standard library decodes it. Any use of `encoding_rs`'s
//! own decoder would link the tables of every legacy encoding into the WebAssembly build.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};

/// Decodes a text file, and drops its byte order mark.
///
/// The file must be UTF-8, or UTF-16 with a byte order mark. The result is `None` for any other bytes.
pub fn decode_text(bytes: &[u8]) -> Option<Cow<'_, str>> {
    match Encoding::for_bom(bytes) {
        Some((encoding, _)) if encoding == UTF_16LE => decode_utf16(bytes, u16::from_le_bytes),
        Some((encoding, _)) if encoding == UTF_16BE => decode_utf16(bytes, u16::from_be_bytes),
        _ => Some(without_bom(str::from_utf8(bytes).ok()?).into()),
    }
}

/// Drops every byte order mark at the start of `text`. `read_to_string` leaves a file's mark in place.
pub fn without_bom(mut text: &str) -> &str {
    while let Some((_, length)) = Encoding::for_bom(text.as_bytes()) {
        text = &text[length..];
    }
    text
}

fn decode_utf16(bytes: &[u8], code_unit: fn([u8; 2]) -> u16) -> Option<Cow<'static, str>> {
    let (pairs, odd_byte) = bytes.as_chunks();
    if !odd_byte.is_empty() {
        return None;
    }
    let code_units: Vec<u16> = pairs.iter().copied().map(code_unit).collect();
    let text = String::from_utf16(&code_units).ok()?;
    Some(without_bom(&text).to_owned().into())
}
