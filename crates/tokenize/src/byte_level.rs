//! The alphabet of byte-level BPE, from GPT-2. A printable byte stands for itself, and the other bytes are
//! the characters from U+0100 up.

const fn is_printable(byte: usize) -> bool {
    matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF)
}

/// The character that stands for each byte.
pub(crate) static CHARS: [char; 256] = {
    let mut chars = ['\0'; 256];
    let mut byte = 0;
    let mut spare = 0x100;
    while byte < 256 {
        if is_printable(byte) {
            chars[byte] = byte as u8 as char;
        } else {
            chars[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    chars
};

/// The inverse of [`CHARS`], by code point.
static BYTES: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

/// Appends the bytes that `token` stands for. Characters outside the alphabet are literal text.
pub(crate) fn token_to_bytes(token: &str, out: &mut Vec<u8>) {
    for character in token.chars() {
        match BYTES.get(character as usize) {
            Some(&Some(byte)) => out.push(byte),
            _ => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}
