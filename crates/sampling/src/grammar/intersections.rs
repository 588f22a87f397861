//! Counts the patterns that the `&` operators of a Lark grammar bring together on one string.

use std::collections::HashMap;

/// The most patterns that one terminal of `source` intersects, including those of the terminals that it uses.
pub(super) fn most_patterns(source: &str) -> usize {
    if !source.contains('&') {
        return 1;
    }
    let words = words(source);
    let mut definitions: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut name = "";
    for (index, &word) in words.iter().enumerate() {
        if words.get(index + 1) == Some(&":") {
            name = word;
        } else if word != ":" {
            definitions.entry(name).or_default().push(word);
        }
    }
    let mut counted = HashMap::new();
    definitions.keys().map(|name| count(name, &definitions, &mut counted)).max().unwrap_or(1)
}

/// The counts within one pair of brackets.
#[derive(Default)]
struct Group {
    /// The highest count among the alternatives that have ended.
    alternatives: usize,
    /// The sum over the operands of `&` that have ended, in this alternative.
    operands: usize,
    /// The highest count in the current operand.
    current: usize,
}

impl Group {
    fn total(&self) -> usize {
        self.alternatives.max(self.operands.saturating_add(self.current))
    }
}

/// The count for a word, which is 1 unless the word is the name of a definition.
fn count<'a>(
    name: &'a str,
    definitions: &HashMap<&'a str, Vec<&'a str>>,
    counted: &mut HashMap<&'a str, usize>,
) -> usize {
    let Some(words) = definitions.get(name) else { return 1 };
    if let Some(&known) = counted.get(name) {
        return known;
    }
    // A definition that refers to itself finds this count, which ends the recursion.
    counted.insert(name, 1);
    let mut outer = Vec::new();
    let mut group = Group::default();
    for &word in words {
        match word {
            "(" | "[" => outer.push(std::mem::take(&mut group)),
            ")" | "]" => {
                let inner = group.total();
                group = outer.pop().unwrap_or_default();
                group.current = group.current.max(inner);
            }
            "|" => group = Group { alternatives: group.total(), ..Group::default() },
            "&" => group.operands = group.operands.saturating_add(std::mem::take(&mut group.current)),
            _ => group.current = group.current.max(count(word, definitions, counted)),
        }
    }
    counted.insert(name, group.total());
    group.total()
}

/// Splits Lark into names, strings, patterns and single characters, without comments and white space.
fn words(source: &str) -> Vec<&str> {
    let is_in_name = |character: char| character.is_alphanumeric() || character == '_' || character == '-';
    let mut words = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        let is_comment = first == '#' || rest.starts_with("//");
        let length = match first {
            _ if is_comment => rest.find('\n').unwrap_or(rest.len()),
            '"' | '/' => quoted_length(rest.as_bytes()),
            _ if is_in_name(first) => rest.len() - rest.trim_start_matches(is_in_name).len(),
            _ => first.len_utf8(),
        };
        if !is_comment {
            words.push(&rest[..length]);
        }
        rest = rest[length..].trim_start();
    }
    words
}

/// The length of the string or pattern that the first byte opens, including both delimiters.
fn quoted_length(text: &[u8]) -> usize {
    let mut at = 1;
    while at < text.len() && text[at] != text[0] {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    text.len().min(at + 1)
}
