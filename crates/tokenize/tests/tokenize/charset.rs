//! Text files as editors save them.

use weftline_tokenize::decode_text;

const TEXT: &str = "Café \u{feff}🦉\r\n";

#[test]
fn utf8_and_utf16_decode_alike_and_lose_only_the_leading_byte_order_mark() {
    let marked = format!("\u{feff}{TEXT}");
    let little_endian: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for saved in [TEXT.as_bytes(), marked.as_bytes(), &little_endian, &big_endian] {
        assert_eq!(decode_text(saved).as_deref(), Some(TEXT));
    }
}

#[test]
fn invalid_bytes_are_refused_and_never_replaced() {
    let latin1 = b"caf\xE9".as_slice();
    let odd_length = b"\xFF\xFEa\0b";
    let lone_surrogate = b"\xFF\xFE\x00\xD8";
    for saved in [latin1, odd_length, lone_surrogate] {
        assert_eq!(decode_text(saved), None);
    }
}
