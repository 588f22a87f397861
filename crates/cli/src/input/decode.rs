//! Decodes a file's bytes into text, in whichever encoding the user's editor or spreadsheet saved it.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use weftline_tokenize::without_bom;

use crate::output;

/// Windows writes `\r\n` (or `\r\r\n`, after a second conversion), and old Macs a lone `\r`.
const LINE_ENDS: [&str; 4] = ["\r\r\n", "\r\n", "\r", "\n"];
/// The fewest distinct characters that must set a detected encoding apart from Windows-1252.
const TELLING_CHARACTERS: usize = 3;

/// Decodes a text, drops its byte order mark, and ends every line with `\n`. `name` is for messages.
pub fn decode(bytes: &[u8], name: &str) -> Result<String> {
    let encoding = encoding_of(bytes);
    let text = decode_strictly(encoding, bytes, name)?;
    if text.contains('\0') {
        bail!("{name} is not text, since it holds a NUL byte; save it as UTF-8");
    }
    if ![UTF_8, UTF_16LE, UTF_16BE].contains(&encoding) {
        // Any bytes are valid in some legacy encoding, so only their content shows a binary file.
        if text.contains(|c: char| c.is_control() && !c.is_whitespace() && c != '\x1B') {
            bail!("{name} is not text, since it is not Unicode and holds control codes; save it as UTF-8");
        }
        check_detection(&text, bytes, name)?;
        output::note(format_args!("reading {name} as {}, since it is not UTF-8", encoding.name()));
    }
    let mut text = without_bom(&text).to_owned();
    for line_end in LINE_ENDS {
        text = text.replace(line_end, "\n");
    }
    Ok(text)
}

/// Decodes `bytes` with nothing dropped or replaced. A byte order mark stays, as U+FEFF.
pub fn decode_strictly(encoding: &'static Encoding, bytes: &[u8], name: &str) -> Result<String> {
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.with_context(|| format!("{name} is too large"))?);
    let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, true);
    if result != DecoderResult::InputEmpty {
        let line = 1 + text.matches('\n').count();
        bail!("{name} is not valid {} on line {line}; save it as UTF-8", encoding.name());
    }
    Ok(text)
}

fn encoding_of(bytes: &[u8]) -> &'static Encoding {
    if let Some((encoding, _)) = Encoding::for_bom(bytes) {
        return encoding;
    }
    match bytes {
        // The detector never guesses UTF-16, which shows in the zero byte of an ASCII first character.
        [1..0x80, 0, ..] => UTF_16LE,
        [0, 1..0x80, ..] => UTF_16BE,
        _ if is_mostly_utf8(bytes) => UTF_8,
        _ => {
            let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
            detector.feed(bytes, true);
            detector.guess(None, Utf8Detection::Deny)
        }
    }
}

/// Refuses a `text` whose encoding was detected from too little. The detector takes a lone `£` for a Polish `Ł`.
fn check_detection(text: &str, bytes: &[u8], name: &str) -> Result<()> {
    let western: HashSet<char> = WINDOWS_1252.decode_without_bom_handling(bytes).0.chars().collect();
    let telling: HashSet<char> = text.chars().filter(|c| !western.contains(c)).collect();
    if telling.len() < TELLING_CHARACTERS
        && let Some(index) = text.lines().position(|line| line.contains(|c| telling.contains(&c)))
    {
        bail!(
            "{name} is not UTF-8, and line {} reads differently in other encodings; save it as UTF-8",
            index + 1
        );
    }
    Ok(())
}

/// Whether `bytes` are UTF-8, perhaps damaged. A damaged UTF-8 file must be refused, since a legacy encoding
/// would garble all its accents.
fn is_mostly_utf8(bytes: &[u8]) -> bool {
    let mut valid_characters = 0;
    let mut invalid_sequences = 0;
    for chunk in bytes.utf8_chunks() {
        valid_characters += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        invalid_sequences += usize::from(!chunk.invalid().is_empty());
    }
    valid_characters >= invalid_sequences
}

/// Converts byte offsets in `text` to the offsets of the same places in `saved`, the bytes that [`decode`] made
/// `text` from.
pub fn to_file_offsets(mut offsets: Vec<&mut usize>, text: &str, saved: &[u8]) {
    let encoding = encoding_of(saved);
    let (decoded, _) = encoding.decode_without_bom_handling(saved);
    offsets.sort();
    restore_line_ends(&mut offsets, text, &decoded);

    // The decoder is fed a byte at a time, so it shows where each character ends.
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let mut bytes_read = 0;
    let mut bytes_decoded = 0;
    for offset in offsets {
        while bytes_decoded < *offset {
            let byte = &saved[bytes_read..=bytes_read];
            let (_, _, written) = decoder.decode_to_utf8_without_replacement(byte, &mut [0; 16], false);
            bytes_read += 1;
            bytes_decoded += written;
        }
        *offset = bytes_read;
    }
}

/// Moves sorted offsets in `text` to `original`, which still has its byte order mark and its own line ends.
fn restore_line_ends(offsets: &mut [&mut usize], text: &str, original: &str) {
    let mut rest = without_bom(original);
    let mut previous = 0;
    for offset in offsets {
        for (index, line) in text[previous..**offset].split('\n').enumerate() {
            if index > 0 {
                rest = LINE_ENDS.iter().find_map(|line_end| rest.strip_prefix(line_end)).unwrap_or(rest);
            }
            rest = &rest[line.len()..];
        }
        previous = **offset;
        **offset = original.len() - rest.len();
    }
}

#[cfg(test)]
mod tests {
    use encoding_rs::{GBK, SHIFT_JIS, WINDOWS_1250, WINDOWS_1251};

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
    fn legacy_encodings_are_detected() {
        for (encoding, text) in [
            (WINDOWS_1252, "Café très bon. It’s 5 €.\n"),
            (WINDOWS_1250, "Lampa przyszła zepsuta, proszę o zwrot pieniędzy. Już mam dość.\n"),
            (WINDOWS_1251, "Лампа пришла разбитой, верните деньги.\n"),
            (SHIFT_JIS, "ランプが壊れて届きました。返金してください。\n"),
            (GBK, "台灯到货时已经坏了，请给我退款。\n"),
        ] {
            assert_eq!(decode(&encoding.encode(text).0, "f").unwrap(), text);
        }
    }

    #[test]
    fn damaged_binary_and_ambiguous_files_are_refused() {
        let refusal = |bytes: &[u8]| decode(bytes, "f").unwrap_err().to_string();
        assert!(refusal(b"tr\xC3\xA8s\ncaf\xE9").contains("not valid UTF-8 on line 2"));
        assert!(refusal(b"\xFF\xFEa\0b").contains("not valid UTF-16"));
        assert!(refusal(b"\xFF\xFE\0\0a\0\0\0").contains("not text"));
        assert!(refusal(b"one\nIt costs \xA35\n").contains("line 2 reads differently"));
        assert!(refusal(b"PK\x03\x04\xFF").contains("not text"));
    }

    #[test]
    fn offsets_move_to_the_saved_bytes() {
        let original = "Café très\r\nbon";
        let text = "Café très\nbon";
        for (saved, expected) in [
            (WINDOWS_1252.encode(original).0.into_owned(), [0, 4, 11, 14]),
            (format!("\u{FEFF}{original}").into_bytes(), [3, 8, 16, 19]),
            (wide(original, u16::to_be_bytes), [0, 8, 22, 28]),
        ] {
            let mut offsets = [0, 5, 12, 15];
            to_file_offsets(offsets.iter_mut().collect(), text, &saved);
            assert_eq!(offsets, expected);
        }
    }
}
