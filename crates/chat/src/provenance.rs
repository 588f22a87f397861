//! Tells the special tokens that a template wrote from those that the request only quotes.
//!
//! A *marker* is the text of a special token, such as `<|im_end|>`. Templates trim, split, join and escape
//! their inputs, so the inputs cannot be looked for in the prompt. Instead the prompt is rendered again from
//! a *disguised* request. In that request one character of each marker, usually `<`, is replaced everywhere
//! by an unused stand-in. A marker that is still intact in the result must be the template's own. The result
//! counts only if putting the characters back gives the true prompt exactly.
//!
//! That check fails if the template searches the request for a marker, as when it cuts an earlier reply at
//! `</think>`. The template's string literals are then disguised too. This only renames a character, so it
//! must give the same prompt. Next, every literal that can be restored without changing the prompt is
//! restored. Only the literals that the template searches for stay disguised.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use serde_json::{Map, Value};

use crate::jinja::Reruns;
use crate::{Error, Prompt, Result};

/// The most string literals with markers in a template. Each costs a rendering or two to classify.
/// Published templates have under a hundred.
const MAX_LITERALS: usize = 512;

/// The byte ranges of the prompt in which markers are the template's own. `markers` lists every marker in it.
pub(crate) fn trusted_ranges(prompt: &Prompt, markers: &[Range<usize>]) -> Result<Vec<Range<usize>>> {
    let guards = markers.iter().filter_map(|marker| guard(&prompt.rendered[marker.clone()]));
    let disguise = Disguise::new(guards.collect(), prompt)?;
    let variables = disguise.object(&prompt.variables);
    if variables == prompt.variables {
        return Ok(Vec::from_iter(Some(0..prompt.rendered.len())));
    }
    let reruns = Reruns::new(&variables, &prompt.globals, prompt.steps);
    let source = prompt.program.source();
    let attempt = |literals: &[Range<usize>]| {
        let text = if literals.is_empty() {
            reruns.render(&prompt.program)?
        } else {
            reruns.render_edited(&disguise.source(source, literals))?
        };
        disguise.undisguised_ranges(&text, &prompt.rendered)
    };
    if let Some(ranges) = attempt(&[]) {
        return Ok(ranges);
    }

    let mut literals = prompt.program.literals()?;
    literals.retain(|literal| source[literal.clone()].contains(|it| disguise.stand_in(it).is_some()));
    if literals.len() > MAX_LITERALS || attempt(&literals).is_none() {
        return Err(Error::QuotedSpecialToken);
    }
    let searched = fewest(literals.clone(), |fewer| attempt(fewer).is_some());
    // If a template splits text at a marker and joins it with the same marker, that marker is the request's.
    let rejoins = |literal: &Range<usize>| {
        is_joiner(source, literal)
            && searched.iter().any(|other| source[other.clone()] == source[literal.clone()])
    };
    literals.retain(|literal| searched.contains(literal) || rejoins(literal));
    attempt(&literals).ok_or(Error::QuotedSpecialToken)
}

/// Removes every item without which `suffices` still holds. Few items are needed, so they are removed in
/// runs, and a run is halved when removing it fails.
fn fewest<T: Clone>(mut items: Vec<T>, suffices: impl Fn(&[T]) -> bool) -> Vec<T> {
    let mut kept = 0;
    let mut run = items.len().div_ceil(2);
    while kept < items.len() {
        let end = items.len().min(kept + run);
        let fewer = [&items[..kept], &items[end..]].concat();
        if suffices(&fewer) {
            items = fewer;
        } else if end - kept > 1 {
            run = (end - kept) / 2;
        } else {
            kept += 1;
            run = items.len().div_ceil(2);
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

/// The character of a marker to disguise. Brackets and punctuation come first, as templates rarely test them.
fn guard(marker: &str) -> Option<char> {
    let first = |wanted: fn(char) -> bool| marker.chars().find(|&character| wanted(character));
    first(|character| matches!(character, '<' | '['))
        .or(first(|character| !character.is_alphanumeric() && !character.is_whitespace()))
        .or(marker.chars().next())
}

/// A substitution of `stand_ins[i]` for `guards[i]`. The guards are sorted.
struct Disguise {
    guards: Vec<char>,
    stand_ins: Vec<char>,
}

impl Disguise {
    fn new(guards: BTreeSet<char>, prompt: &Prompt) -> Result<Self> {
        // These rare ideographs are printable and have no case, so no filter rewrites them.
        let candidates = '\u{20000}'..='\u{2A6D6}';
        let texts = prompt.rendered.chars().chain(prompt.program.source().chars());
        let taken: HashSet<char> = texts.filter(|character| candidates.contains(character)).collect();
        let stand_ins: Vec<char> =
            candidates.filter(|character| !taken.contains(character)).take(guards.len()).collect();
        if stand_ins.len() < guards.len() {
            return Err(Error::QuotedSpecialToken);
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

    /// A copy of `source` in which the given literals are disguised. `literals` must be in source order.
    fn source(&self, source: &str, literals: &[Range<usize>]) -> String {
        let mut source = source.to_owned();
        for literal in literals.iter().rev() {
            source.replace_range(literal.clone(), &self.text(&source[literal.clone()]));
        }
        source
    }

    /// The ranges of `truth` between the stand-ins of `disguised`, if the two are otherwise equal.
    fn undisguised_ranges(&self, disguised: &str, truth: &str) -> Option<Vec<Range<usize>>> {
        let mut ranges = Vec::new();
        let mut from = 0;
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
