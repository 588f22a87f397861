//! Reading users' text, however their editor saved it.

use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};

const STDIN: &str = "standard input";

/// The text of a file, as [`decode`] reads it. `-` is standard input.
pub fn file_text(path: &Path) -> Result<String> {
    file_text_and_bytes(path).map(|(text, _)| text)
}

/// The text of a file, and the bytes that it was read from.
pub fn file_text_and_bytes(path: &Path) -> Result<(String, Vec<u8>)> {
    let name = if path == "-" { STDIN.into() } else { path.display().to_string() };
    let read = || std::fs::read(path).with_context(|| format!("cannot read {name}"));
    let bytes = if path == "-" { stdin_bytes() } else { read() }?;
    Ok((decode(&bytes, &name)?, bytes))
}

/// The JSON in a file.
pub fn json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&file_text(path)?).with_context(|| format!("{} is not valid JSON", path.display()))
}

/// All of standard input, as [`decode`] reads it.
pub fn stdin_text() -> Result<String> {
    decode(&stdin_bytes()?, STDIN)
}

/// All of standard input with nothing changed, which must be UTF-8.
pub fn stdin_exact() -> Result<String> {
    utf8(&stdin_bytes()?, STDIN).map(str::to_owned)
}

fn stdin_bytes() -> Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        crate::output::note(format_args!("reading {STDIN}; end it with Ctrl-D"));
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).with_context(|| format!("cannot read {STDIN}"))?;
    Ok(bytes)
}

const MARK: &str = "\u{FEFF}";
/// Windows writes `\r\n` (or `\r\r\n`, after a second conversion), and old Macs a lone `\r`.
const LINE_ENDS: [&str; 4] = ["\r\r\n", "\r\n", "\r", "\n"];

enum Encoding {
    Utf8,
    Utf16Le,
    Utf16Be,
}

impl Encoding {
    /// Without a mark, an ASCII first character still tells UTF-16 and its byte order.
    fn of(bytes: &[u8]) -> Self {
        match bytes {
            [0xFF, 0xFE, ..] | [1..0x80, 0, ..] => Self::Utf16Le,
            [0xFE, 0xFF, ..] | [0, 1..0x80, ..] => Self::Utf16Be,
            _ => Self::Utf8,
        }
    }

    fn encode(self, text: &str) -> Vec<u8> {
        match self {
            Self::Utf8 => text.into(),
            Self::Utf16Le => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            Self::Utf16Be => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        }
    }
}

/// Reads UTF-8 or UTF-16, drops a byte order mark, and ends every line with `\n`.
fn decode(bytes: &[u8], name: &str) -> Result<String> {
    let text = match Encoding::of(bytes) {
        Encoding::Utf8 => utf8(bytes, name)?.to_owned(),
        Encoding::Utf16Le => utf16(bytes, u16::from_le_bytes, name)?,
        Encoding::Utf16Be => utf16(bytes, u16::from_be_bytes, name)?,
    };
    if text.contains('\0') {
        bail!("{name} is not text, since it holds a NUL byte; save it as UTF-8");
    }
    let text = text.trim_start_matches(MARK).to_owned();
    Ok(LINE_ENDS.iter().fold(text, |text, end| text.replace(end, "\n")))
}

/// Moves offsets in `text` to the same places in the bytes that it was decoded from.
pub fn to_saved(mut offsets: Vec<&mut usize>, text: &str, saved: &[u8]) {
    let encode = |text: &str| Encoding::of(saved).encode(text);
    let (mark, line_ends) = (encode(MARK), LINE_ENDS.map(encode));
    let (mut from, mut at) = (0, 0);
    while saved[at..].starts_with(&mark) {
        at += mark.len();
    }
    offsets.sort();
    for offset in offsets {
        for (index, line) in text[from..*offset].split('\n').enumerate() {
            let end = line_ends.iter().find(|end| index > 0 && saved[at..].starts_with(end));
            at += end.map_or(0, Vec::len) + encode(line).len();
        }
        from = std::mem::replace(offset, at);
    }
}

fn utf8<'a>(bytes: &'a [u8], name: &str) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        let line = 1 + bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("{name} is not valid UTF-8 (byte 0x{:02X} on line {line}); save it as UTF-8", bytes[at])
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16, name: &str) -> Result<String> {
    let (pairs, odd) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    let text = text.ok().filter(|_| odd.is_empty());
    text.with_context(|| format!("{name} begins as UTF-16 but is not valid UTF-16; save it as UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wide(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn every_way_to_save_a_text_reads_the_same() {
        for saved in ["Café\n🦉\n", "\u{FEFF}Café\r\n🦉\r\n", "Café\r🦉\r"] {
            for bytes in [saved.into(), wide(saved, u16::to_le_bytes), wide(saved, u16::to_be_bytes)] {
                assert_eq!(decode(&bytes, "f").unwrap(), "Café\n🦉\n", "{bytes:?}");
            }
        }
    }

    #[test]
    fn other_bytes_are_refused() {
        let refusal = |bytes: &[u8]| decode(bytes, "f").unwrap_err().to_string();
        assert!(refusal(b"one\ncaf\xE9").contains("byte 0xE9 on line 2"));
        assert!(refusal(b"\xFF\xFEa\0b").contains("not valid UTF-16"));
        assert!(refusal(b"\xFF\xFE\0\0a\0\0\0").contains("not text"));
    }
}
