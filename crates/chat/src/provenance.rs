//! Tells the markers that a template wrote from those that came from the request.
//!
//! Templates trim, split, join and escape their inputs, so the inputs cannot be looked for in the
//! prompt. Instead the prompt is rendered again with a character that each marker needs, usually
//! `<`, replaced throughout the request by an unused stand-in. Whatever the template then does, a
//! marker that survives intact is its own. The result counts only if putting the characters back
//! gives the true prompt exactly.
//!
//! It will not if the template looks for such a character in the request, as when it cuts an earlier
//! reply at `</think>`. Then the template's string literals get stand-ins too, which is a mere
//! renaming and must give the same prompt, and all that can be restored without changing it are.
//! That leaves disguised only the literals that the template searches for.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use serde_json::{Map, Value};

use crate::jinja::Reruns;
use crate::{Error, Prompt, Result};

/// Each costs a rendering or two to sort out. Published templates have under a hundred.
const MAX_LITERALS: usize = 512;

/// The parts of the prompt in which markers are the template's. `markers` are all that it spells.
pub(crate) fn trusted_ranges(prompt: &Prompt, markers: &[Range<usize>]) -> Result<Vec<Range<usize>>> {
    let guards = markers.iter().filter_map(|marker| guard(&prompt.text[marker.clone()]));
    let disguise = Disguise::new(guards.collect(), prompt)?;
    let variables = disguise.object(&prompt.variables);
    if variables == prompt.variables {
        return Ok(Vec::from_iter(Some(0..prompt.text.len())));
    }
    let reruns = Reruns::new(&variables, &prompt.globals, prompt.steps);
    let source = prompt.program.source();
    let attempt = |literals: &[Range<usize>]| {
        let text = if literals.is_empty() {
            reruns.render(&prompt.program)?
        } else {
            reruns.render_edited(&disguise.source(source, literals))?
        };
        disguise.undisguised_ranges(&text, &prompt.text)
    };
    if let Some(ranges) = attempt(&[]) {
        return Ok(ranges);
    }

    let mut literals = prompt.program.literals()?;
    literals.retain(|literal| source[literal.clone()].contains(|it| disguise.stand_in(it).is_some()));
    if literals.len() > MAX_LITERALS || attempt(&literals).is_none() {
        return Err(Error::QuotedMarker);
    }
    let searched = fewest(literals.clone(), |fewer| attempt(fewer).is_some());
    // Splitting at a marker and joining with it again puts back the request's own.
    let rejoins = |literal: &Range<usize>| {
        is_joiner(source, literal)
            && searched.iter().any(|other| source[other.clone()] == source[literal.clone()])
    };
    literals.retain(|literal| searched.contains(literal) || rejoins(literal));
    attempt(&literals).ok_or(Error::QuotedMarker)
}

/// Drops all the `items` that `suffices` can do without. Few are needed, so they go in runs that
/// halve on a failure.
fn fewest<T: Clone>(mut items: Vec<T>, suffices: impl Fn(&[T]) -> bool) -> Vec<T> {
    let (mut kept, mut run) = (0, items.len().div_ceil(2));
    while kept < items.len() {
        let end = items.len().min(kept + run);
        let fewer = [&items[..kept], &items[end..]].concat();
        if suffices(&fewer) {
            items = fewer;
        } else if end - kept > 1 {
            run = (end - kept) / 2;
        } else {
            (kept, run) = (kept + 1, items.len().div_ceil(2));
        }
    }
    items
}

/// Whether the literal is the `x` of `join('x')` or `'x'.join(…)`.
fn is_joiner(source: &str, literal: &Range<usize>) -> bool {
    let before = source[..literal.start].trim_end_matches(['\'', '"', ' ']);
    let after = source[literal.end..].trim_start_matches(['\'', '"']);
    before.ends_with("join(") || after.starts_with(".join(")
}

/// The character of a marker that the request is denied: one that templates rarely depend on.
fn guard(marker: &str) -> Option<char> {
    let first = |wanted: fn(char) -> bool| marker.chars().find(|&character| wanted(character));
    first(|character| matches!(character, '<' | '['))
        .or(first(|character| !character.is_alphanumeric() && !character.is_whitespace()))
        .or(marker.chars().next())
}

/// Replaces `guards[i]`, which are sorted, with `stand_ins[i]`.
struct Disguise {
    guards: Vec<char>,
    stand_ins: Vec<char>,
}

impl Disguise {
    fn new(guards: BTreeSet<char>, prompt: &Prompt) -> Result<Self> {
        // Rare ideographs: printable and caseless, so that no filter rewrites them.
        let candidates = '\u{20000}'..='\u{2A6D6}';
        let texts = prompt.text.chars().chain(prompt.program.source().chars());
        let taken: HashSet<char> = texts.filter(|character| candidates.contains(character)).collect();
        let stand_ins: Vec<char> =
            candidates.filter(|character| !taken.contains(character)).take(guards.len()).collect();
        if stand_ins.len() < guards.len() {
            return Err(Error::QuotedMarker);
        }
        Ok(Self { guards: guards.into_iter().collect(), stand_ins })
    }

    fn stand_in(&self, character: char) -> Option<char> {
        self.guards.binary_search(&character).ok().map(|index| self.stand_ins[index])
    }

    fn text(&self, text: &str) -> String {
        text.chars().map(|character| self.stand_in(character).unwrap_or(character)).collect()
    }

    fn object(&self, object: &Map<String, Value>) -> Map<String, Value> {
        object.iter().map(|(key, value)| (self.text(key), self.value(value))).collect()
    }

    fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(object) => self.object(object).into(),
            other => other.clone(),
        }
    }

    /// `source` with the given literals, which are in order, disguised.
    fn source(&self, source: &str, literals: &[Range<usize>]) -> String {
        let mut source = source.to_owned();
        for literal in literals.iter().rev() {
            source.replace_range(literal.clone(), &self.text(&source[literal.clone()]));
        }
        source
    }

    /// The ranges of `truth` between the stand-ins of `disguised`, if the two are otherwise equal.
    fn undisguised_ranges(&self, disguised: &str, truth: &str) -> Option<Vec<Range<usize>>> {
        let (mut ranges, mut from) = (Vec::new(), 0);
        let mut disguised = disguised.chars();
        for (at, expected) in truth.char_indices() {
            let found = disguised.next()?;
            if Some(found) == self.stand_in(expected) {
                ranges.push(from..at);
                from = at + expected.len_utf8();
            } else if found != expected {
                return None;
            }
        }
        ranges.push(from..truth.len());
        disguised.next().is_none().then_some(ranges)
    }
}
