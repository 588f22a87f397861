//! Mutations for fuzzing. They keep most of an input's structure, so that the input gets deep into a parser.

use serde_json::{Value, json};

use crate::Rng;

/// Integers at the edges of types and of limits.
#[rustfmt::skip]
const EDGES: &[u64] = &[
    0, 1, 2, 3, 7, 8, 9, 31, 32, 33, 255, 256, 512, 1024, 4096, 65_535, 65_536, 1 << 24, (1 << 24) + 1,
    1 << 31, (1 << 32) - 1, 1 << 32, 1 << 61, 1 << 63, u64::MAX,
];
const FLOATS: &[f64] = &[0.0, -0.0, -1.0, 0.5, 1.5, 1e-45, 1e-30, 1e-300, 3e38, 1e308, -1e308];
#[rustfmt::skip]
const SCRAPS: &[&str] = &[
    " ", "  ", "\n", "\r\n", "\0", "\"", "'", "\\", "<", ">", "{", "}", "[", "]", "(", ")", ",", ":", "=", "|",
    "#", "/", "..", "-", "+", "*", "0", "7", "a", "A", "é", "e\u{301}", "ß", "▁", "Ġ", "🦉", "\u{feff}", "\u{a0}",
];

/// Picks one of `items` at random.
pub fn pick<'a, T>(random: &mut Rng, items: &'a [T]) -> &'a T {
    &items[random.usize(..items.len())]
}

/// Returns an integer that is near `old`, or at the edge of a type or limit.
pub fn integer(random: &mut Rng, old: u64) -> u64 {
    let near = [old.wrapping_add(1), old.wrapping_sub(1), old.wrapping_mul(2), old / 2];
    let choices = if random.bool() { &near[..] } else { EDGES };
    *pick(random, choices)
}

/// Returns a finite number that is an edge case.
pub fn float(random: &mut Rng) -> f64 {
    *pick(random, FLOATS)
}

/// Overwrites a byte or a little-endian integer within the first `span` bytes, or cuts the end off.
pub fn bytes(random: &mut Rng, bytes: &mut Vec<u8>, span: usize) {
    let at = random.usize(..span.min(bytes.len()).max(1));
    let Some(&old) = bytes.get(at) else { return };
    let (new, size) = match random.u8(..8) {
        0 => return bytes.truncate(random.usize(at..bytes.len())),
        1..4 => (random.u64(..), 1),
        _ => (integer(random, old.into()), *pick(random, &[1, 4, 8])),
    };
    for (byte, new) in bytes[at..].iter_mut().zip(new.to_le_bytes()).take(size) {
        *byte = new;
    }
}

/// Cuts, repeats or copies a part of `text`, or puts in one of `words` or an awkward character.
pub fn text(random: &mut Rng, text: &mut String, words: &[&str]) {
    let span = |random: &mut Rng| {
        let start = text.floor_char_boundary(random.usize(..=text.len()));
        start..text.ceil_char_boundary(start + random.usize(..12))
    };
    let here = span(random);
    let elsewhere = span(random);
    let (replaced, new) = match random.u8(..12) {
        0 => (here.start..text.len(), String::new()),
        1 | 2 => (here, String::new()),
        3 => (here.clone(), text[here].repeat(random.usize(2..20))),
        4 => (here, text[elsewhere].to_owned()),
        5..9 if !words.is_empty() => (here.start..here.start, pick(random, words).to_string()),
        _ => (here.start..here.start, pick(random, SCRAPS).to_string()),
    };
    text.replace_range(replaced, &new);
}

/// Changes one value somewhere in `root`. `words` serve as new keys and strings.
pub fn json(random: &mut Rng, root: &mut Value, words: &[&str]) {
    let donor = descend(random, root).clone();
    let value = descend(random, root);
    let word = *pick(random, words);
    let new = match random.u8(..8) {
        0 => donor,
        1 => integer(random, 1).into(),
        2 => float(random).into(),
        3 | 4 => word.into(),
        5 => json!([value]),
        _ => pick(random, &[json!(null), json!(true), json!(false), json!(""), json!([]), json!({})]).clone(),
    };
    match value {
        _ if random.u8(..4) == 0 => *value = new,
        Value::Bool(flag) => *flag = !*flag,
        Value::Number(old) if old.is_u64() => *value = integer(random, old.as_u64().unwrap_or(0)).into(),
        Value::Number(_) => *value = float(random).into(),
        Value::String(old) => text(random, old, words),
        Value::Array(items) if !items.is_empty() => {
            let at = random.usize(..items.len());
            if random.bool() { drop(items.remove(at)) } else { items.push(items[at].clone()) }
        }
        Value::Object(map) if !map.is_empty() && random.bool() => {
            let key = map.keys().nth(random.usize(..map.len())).cloned().unwrap_or_default();
            let old = map.shift_remove(&key);
            map.extend(old.filter(|_| random.bool()).map(|old| (word.to_owned(), old)));
        }
        Value::Object(map) => drop(map.insert(word.to_owned(), new)),
        _ => *value = new,
    }
}

/// Picks a value by a random walk down from `value`, so that a long list is no likelier to be entered than a short
/// one.
fn descend<'a>(random: &mut Rng, value: &'a mut Value) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|map| map.len())).unwrap_or(0);
    if count == 0 || random.u8(..6) == 0 {
        return value;
    }
    let at = random.usize(..count);
    let child = match value {
        Value::Array(items) => items.get_mut(at),
        other => other.as_object_mut().and_then(|map| map.values_mut().nth(at)),
    };
    descend(random, child.expect("it was counted"))
}
