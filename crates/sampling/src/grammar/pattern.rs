//! Rewrites a JSON Schema's `pattern` for llguidance, which has no look-around and no back-references.

use std::iter::Peekable;
use std::str::Chars;

use llguidance::derivre::{self, RegexAst, RegexBuilder};

#[cfg(not(target_family = "wasm"))]
use super::backtracking::Backtracking;

/// Look-around needs a backtracking matcher, which is too large for the browser's package.
pub(super) const CAN_MATCH_LOOK_AROUND: bool = cfg!(not(target_family = "wasm"));
const LOOK_AROUND: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];
/// The most look-aheads that become patterns of their own. The work can double with each pattern on a string.
const MAX_LOOK_AHEADS: usize = 4;

/// A whole pattern, compiled to search texts.
pub(super) enum Search {
    Regular(Box<derivre::Regex>),
    #[cfg(not(target_family = "wasm"))]
    Backtracking(Backtracking),
}

impl Search {
    pub fn new(pattern: &str) -> Result<Self, String> {
        let source = llguidance::regex_to_lark(&respell(pattern), "dw");
        #[cfg(not(target_family = "wasm"))]
        if relax(pattern).is_some() {
            return Ok(Self::Backtracking(Backtracking::new(source)?));
        }
        let mut builder = RegexBuilder::new();
        let expression = builder.mk(&RegexAst::SearchRegex(source)).map_err(|cause| cause.to_string())?;
        Ok(Self::Regular(builder.to_regex(expression).into()))
    }

    /// Searches `text`. Any backtracking is taken from `backtracks_left`.
    #[cfg_attr(target_family = "wasm", allow(unused_variables))]
    pub fn is_match(&mut self, text: &str, backtracks_left: &mut usize) -> Result<bool, String> {
        match self {
            Self::Regular(regex) => Ok(regex.is_match(text)),
            #[cfg(not(target_family = "wasm"))]
            Self::Backtracking(regex) => regex.is_match(text, backtracks_left),
        }
    }
}

/// A pattern that matches exactly `text`.
pub(super) fn literal(text: &str) -> String {
    text.chars().map(|character| format!("\\x{{{:x}}}", u32::from(character))).collect::<Vec<_>>().concat()
}

/// Respells what JavaScript reads as a plain character and Rust does not: `\<`, `\é`, and `[` in a class.
pub(super) fn respell(pattern: &str) -> String {
    atoms(pattern).concat()
}

/// Patterns that llguidance can enforce, all of which match wherever `pattern` does. `None` if llguidance can
/// enforce `pattern` itself.
pub(super) fn relax(pattern: &str) -> Option<Vec<String>> {
    let atoms = atoms(pattern);
    if !atoms.iter().any(|atom| is_unsupported(atom)) {
        return None;
    }
    let mut kept = String::new();
    let mut look_aheads = Vec::new();
    let mut depth = 0;
    let mut has_alternatives = false;
    let mut rest = atoms.as_slice();
    while let [atom, ..] = rest {
        let mut length = 1;
        if LOOK_AROUND.contains(&atom.as_str()) {
            length = group_length(rest);
            let group = &rest[1..length];
            // Counted repetitions and Unicode classes are too costly to intersect with another pattern.
            let is_simple = !group.iter().any(|atom| is_unsupported(atom) || atom.contains('{'));
            if atom == "(?=" && kept == "^" && is_simple && look_aheads.len() < MAX_LOOK_AHEADS {
                look_aheads.push(format!("^(?:{}", group.concat()));
            }
        } else if is_back_reference(atom) {
            kept += r"(?:[\s\S]*)";
        } else if !is_unsupported(atom) {
            depth += depth_change(atom);
            has_alternatives |= depth == 0 && atom == "|";
            kept += atom;
        }
        rest = &rest[length..];
    }
    // A look-ahead in one alternative says nothing about the texts that match another.
    if has_alternatives {
        look_aheads.clear();
    }
    look_aheads.push(kept);
    Some(look_aheads)
}

fn is_unsupported(atom: &str) -> bool {
    LOOK_AROUND.contains(&atom) || atom == r"\b" || atom == r"\B" || is_back_reference(atom)
}

fn is_back_reference(atom: &str) -> bool {
    matches!(atom.as_bytes(), [b'\\', b'1'..=b'9'])
}

fn depth_change(atom: &str) -> i32 {
    i32::from(atom.starts_with('(')) - i32::from(atom == ")")
}

/// The number of atoms in the group that the first atom opens, including both parentheses.
fn group_length(atoms: &[String]) -> usize {
    let mut depth = 0;
    let closes = |atom: &String| {
        depth += depth_change(atom);
        depth == 0
    };
    atoms.iter().position(closes).map_or(atoms.len(), |index| index + 1)
}

/// Splits a pattern into escapes, whole classes, the openers of look-around groups, and single characters.
fn atoms(pattern: &str) -> Vec<String> {
    let mut atoms = Vec::new();
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        atoms.push(match character {
            '\\' => escape(&mut characters),
            '[' => class(&mut characters),
            '(' => {
                let ahead: String = characters.clone().take(3).collect();
                let opener = LOOK_AROUND.into_iter().find(|opener| ahead.starts_with(&opener[1..]));
                let opener = opener.unwrap_or("(");
                characters.by_ref().take(opener.len() - 1).for_each(drop);
                opener.to_owned()
            }
            _ => character.to_string(),
        });
    }
    atoms
}

/// Reads an escape after its backslash.
fn escape(characters: &mut Peekable<Chars>) -> String {
    match characters.next() {
        Some(plain) if plain == '<' || plain == '>' || !plain.is_ascii() => plain.to_string(),
        Some(escaped) => format!("\\{escaped}"),
        None => "\\".to_owned(),
    }
}

/// Reads a class after its `[`. Rust's `[:alpha:]`, `&&[...]` and `--[...]` keep their meaning.
fn class(characters: &mut Peekable<Chars>) -> String {
    let mut class = "[".to_owned();
    let mut depth = 1;
    while depth > 0
        && let Some(character) = characters.next()
    {
        let may_nest = characters.peek() == Some(&':') || class.ends_with("&&") || class.ends_with("--");
        match character {
            '\\' => class += &escape(characters),
            '[' if !may_nest => class += r"\[",
            _ => {
                depth += i32::from(character == '[') - i32::from(character == ']');
                class.push(character);
            }
        }
    }
    class
}
