//! The streaming decoder and stop strings.

use proptest::prelude::*;
use weftline_tokenize::{StopMatcher, TokenKind};

use crate::toy::{self, CONTROL, NORMAL, USER_DEFINED};

#[test]
fn a_character_is_never_split_and_a_stray_byte_is_replaced() {
    let owl_start = toy::spell(&[0xF0, 0x9F]);
    let tokenizer =
        toy::load(&toy::byte_level("gpt-2", &[(&owl_start, NORMAL), ("ok", NORMAL), ("Ġgo", NORMAL)], &[]));
    let script = [256, 0xA6, 0x89, 257, 0x80, 258];
    let mut decoder = tokenizer.decoder();
    assert_eq!(script.map(|id| decoder.push(id)), ["", "", "🦉", "ok", "\u{FFFD}", " go"]);
    assert_eq!(tokenizer.decode(&script), "🦉ok\u{FFFD} go");
    assert_eq!([decoder.push(256), decoder.finish(), decoder.finish()], ["", "\u{FFFD}", ""]);
}

#[test]
fn a_reply_keeps_its_first_space() {
    let tokenizer = toy::load(&toy::space_marked("llama", &toy::normal("▁red ▁kite")));
    let mut decoder = tokenizer.decoder();
    assert_eq!([256, 257].map(|id| decoder.push(id)).concat(), " red kite");
}

#[test]
fn special_tokens_are_hidden_unless_asked_for_and_padding_is_empty() {
    let tokenizer =
        toy::load(&toy::byte_level("gpt-2", &[("<｜call▁me｜>", CONTROL), ("<think>", USER_DEFINED)], &[]));
    let text = |show| {
        let mut decoder = tokenizer.decoder().show_special(show);
        [256, 257, 258, 259, u32::MAX].map(|id| decoder.push(id)).concat()
    };
    assert_eq!(text(false), "<think>");
    assert_eq!(text(true), "<｜call▁me｜><think>");
    assert_eq!(tokenizer.token_kind(258), TokenKind::Unused);
}

#[test]
fn a_stop_string_is_found_across_pieces() {
    let mut stop = StopMatcher::new(["##END", ""]);
    assert_eq!(["a#", "#E", "NDb", "c"].map(|piece| stop.push(piece)), ["a", "", "", ""]);
    assert_eq!(stop.matched(), Some("##END"));
    assert_eq!(stop.finish(), "");
}

#[test]
fn held_text_is_released_once() {
    let mut stop = StopMatcher::new(["pear tree"]);
    assert_eq!([stop.push("one pear"), stop.finish(), stop.finish()], ["one ", "pear", ""]);
    assert_eq!(stop.matched(), None);
}

/// The text of a reply, and whether `stop` ended it. Id 256 is `<|im_start|>`, and 257 `<pad>`.
fn stopped(stop: &str, ids: &[u32]) -> (String, bool) {
    let tokenizer =
        toy::load(&toy::byte_level("gpt-2", &[("<|im_start|>", CONTROL), ("<pad>", CONTROL)], &[]));
    let mut decoder = tokenizer.decoder();
    let mut matcher = StopMatcher::new([stop]);
    let mut text = String::new();
    for &id in ids {
        text += &matcher.push(&decoder.push(id));
        if let Some(name) = decoder.hidden_name(id) {
            text += &matcher.push_hidden(name);
        }
    }
    (text + &matcher.finish(), matcher.matched().is_some())
}

#[test]
fn a_stop_string_may_name_a_hidden_token() {
    let [a, b, c, d] = b"abcd".map(u32::from);
    let reply = [a, 257, b, 256, c, d];
    let cases = [
        ("<|im_start|>", "ab", true),
        ("b<|im_start|>", "a", true),
        ("<|im_start|>c", "ab", true),
        ("<pad>b<|im_start|>c", "a", true),
        // The reader sees `bc`, whatever is hidden between.
        ("bc", "a", true),
        ("b<|im_start|>d", "abcd", false),
        ("a<|im_start|>", "abcd", false),
        ("im", "abcd", false),
        ("b<", "abcd", false),
        (">c", "abcd", false),
    ];
    for (stop, text, matches) in cases {
        assert_eq!(stopped(stop, &reply), (text.to_owned(), matches), "{stop}");
    }
    let many = [vec![a], vec![257; 500], vec![b]].concat();
    assert_eq!(stopped(&format!("{}c", "<pad>".repeat(40)), &many), ("ab".to_owned(), false));
}

proptest! {
    #[test]
    fn streamed_pieces_join_to_the_whole(bytes in prop::collection::vec(prop::sample::select(b"a\xF0\x9F\xA6\x89\xC3\xE2\xED\xFF".to_vec()), 0..12)) {
        let mut decoder = toy::load(&toy::space_marked("llama", &[])).decoder();
        let text: String = bytes.iter().map(|&byte| decoder.push(byte.into())).collect();
        prop_assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&bytes));
    }

    #[test]
    fn stopping_does_not_depend_on_the_cuts(pieces in prop::collection::vec("[aéb]{0,4}", 0..6), stops in prop::collection::vec("[aéb]{1,4}", 0..3)) {
        let mut expected = String::new();
        for character in pieces.concat().chars() {
            expected.push(character);
            if let Some(len) = stops.iter().filter(|stop| expected.ends_with(*stop)).map(String::len).max() {
                expected.truncate(expected.len() - len);
                break;
            }
        }
        let mut stop = StopMatcher::new(&stops);
        let shown: String = pieces.iter().map(|piece| stop.push(piece)).collect();
        prop_assert_eq!(shown + &stop.finish(), expected);
    }
}
