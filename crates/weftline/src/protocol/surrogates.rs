//! Repairs JSON whose strings hold half of a UTF-16 surrogate pair.

/// The length of an escape such as `\u00e9`.
const ESCAPE_BYTES: usize = 6;
const HIGH_SURROGATES: std::ops::Range<u16> = 0xD800..0xDC00;
const LOW_SURROGATES: std::ops::Range<u16> = 0xDC00..0xE000;

/// Replaces the escape of each lone surrogate in `json` with that of U+FFFD, the replacement character.
///
/// JavaScript clients send a lone surrogate when they cut a string in the middle of an emoji. JSON allows
/// that escape, but a Rust string cannot hold it.
pub fn replace_lone_surrogates(json: &mut String) {
    let mut at = 0;
    while let Some(distance) = next_backslash(json, at) {
        at += distance;
        let Some(unit) = escaped_unit(json, at) else {
            // The escaped character may itself be a backslash.
            at += 2;
            continue;
        };
        let next_unit = escaped_unit(json, at + ESCAPE_BYTES);
        if HIGH_SURROGATES.contains(&unit) && next_unit.is_some_and(|next| LOW_SURROGATES.contains(&next)) {
            at += ESCAPE_BYTES;
        } else if HIGH_SURROGATES.contains(&unit) || LOW_SURROGATES.contains(&unit) {
            json.replace_range(at..at + ESCAPE_BYTES, r"\ufffd");
        }
        at += ESCAPE_BYTES;
    }
}

/// The UTF-16 code unit of the `\u` escape that begins at the byte `at`, if there is such an escape.
fn escaped_unit(json: &str, at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?;
    u16::from_str_radix(digits, 16).ok()
}

/// How many bytes lie between the byte `at` and the next backslash.
fn next_backslash(json: &str, at: usize) -> Option<usize> {
    json.as_bytes().get(at..)?.iter().position(|&byte| byte == b'\\')
}
