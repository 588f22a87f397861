//! Chooses which GBNF rules become Lark terminals.
//!
//! Terminals make masks fast, but Lark's lexer never ends a terminal while any terminal could take the next
//! character. It would thus reject every text of `[a-z]+ "s"` as two terminals. A rule without recursion is
//! therefore a terminal only if it cannot take a character that must begin the next terminal. Any other rule is
//! split into its parts, down to single characters, which are always safe.

use std::collections::HashMap;

use super::{Item, Repeat, Rule};

/// The most passes over the rules for one step of the analysis. Past this limit or the next, every rule is split.
const MAX_PASSES: usize = 64;
/// The most terminals, each of which is compared with every other.
const MAX_TERMINALS: usize = 2_000;

/// A superset of some characters, with a bit for each ASCII character.
pub(super) type CharSet = u128;
/// NUL shares its bit with every character beyond ASCII.
pub(super) const BEYOND_ASCII: CharSet = 1;

pub(super) fn char_set(first: char, last: char) -> CharSet {
    let beyond = if last.is_ascii() { 0 } else { BEYOND_ASCII };
    (u32::from(first)..=u32::from(last).min(127)).fold(beyond, |set, code| set | (1 << code))
}

/// Whether each rule is to be a terminal.
pub(super) fn choose(rules: &[Rule], root: usize) -> Vec<bool> {
    let mut known = vec![None; rules.len()];
    let is_regular: Vec<bool> = (0..rules.len()).map(|index| is_regular(rules, index, &mut known)).collect();
    if is_regular[root] {
        return is_regular;
    }
    split_unsafe(rules, root, is_regular).unwrap_or_else(|| vec![false; rules.len()])
}

/// Whether a rule reaches no recursion and no token. `known` holds the answers so far.
fn is_regular(rules: &[Rule], index: usize, known: &mut [Option<bool>]) -> bool {
    if let Some(answer) = known[index] {
        return answer;
    }
    // A rule that reaches itself finds this answer.
    known[index] = Some(false);
    let answer = rules[index].iter().flatten().all(|item| match item {
        Item::Text(_) | Item::Class(..) => true,
        Item::Tokens(_) => false,
        Item::Rule(inner, _) => is_regular(rules, *inner, known),
    });
    known[index] = Some(answer);
    answer
}

/// Splits terminals until all are safe. The result is `None` if that takes too much work.
fn split_unsafe(rules: &[Rule], root: usize, mut is_terminal: Vec<bool>) -> Option<Vec<bool>> {
    let shapes = shapes(rules)?;
    for _ in 0..MAX_PASSES {
        let Followers { of_rules, of_characters } = Followers::of(rules, root, &shapes, &is_terminal)?;
        let terminals: Vec<(usize, CharSet)> =
            of_rules.into_iter().filter(|&(index, _)| is_terminal[index]).collect();
        if terminals.len() + of_characters.len() > MAX_TERMINALS {
            return None;
        }
        let mut is_settled = true;
        for &(index, follower) in &terminals {
            let shape = shapes[index];
            let others = terminals.iter().filter(|(other, _)| *other != index);
            let mut rivals = others
                .map(|&(other, follower)| (shapes[other].first, follower))
                .chain(of_characters.iter().map(|(&first, &follower)| (first, follower)));
            let overruns_a_rival =
                rivals.any(|(first, follower)| first & shape.first != 0 && follower & shape.later != 0);
            if overruns_a_rival || follower & shape.extending != 0 {
                is_terminal[index] = false;
                is_settled = false;
            }
        }
        if is_settled {
            return Some(is_terminal);
        }
    }
    None
}

/// What the texts of an expression look like.
#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    may_be_empty: bool,
    /// The characters that a text can begin with.
    first: CharSet,
    /// The characters that a text can have after its first.
    later: CharSet,
    /// The characters with which a whole text that is not empty can go on towards a longer one.
    extending: CharSet,
}

impl Shape {
    const EMPTY: Self = Self { may_be_empty: true, first: 0, later: 0, extending: 0 };

    fn character(first: CharSet) -> Self {
        Self { first, ..Self::default() }
    }

    fn of(item: &Item, shapes: &[Self]) -> Self {
        match item {
            Item::Text(text) => {
                text.chars().map(|one| Self::character(char_set(one, one))).fold(Self::EMPTY, Self::then)
            }
            Item::Class(_, set) => Self::character(*set),
            Item::Tokens(_) => Self::character(CharSet::MAX),
            Item::Rule(index, repeat) => shapes[*index].repeated(*repeat),
        }
    }

    fn then(self, next: Self) -> Self {
        let next_after_text = if self.first == 0 { 0 } else { next.first };
        let later = self.later | next_after_text | next.later;
        let continuing = if self.may_be_empty { self.extending | self.first } else { self.extending };
        let extending = if continuing & next.first != 0 {
            later
        } else if next.may_be_empty {
            self.extending | next_after_text | next.extending
        } else {
            next.extending
        };
        let first = if self.may_be_empty { self.first | next.first } else { self.first };
        Self { may_be_empty: self.may_be_empty && next.may_be_empty, first, later, extending }
    }

    fn or(self, other: Self) -> Self {
        let later = self.later | other.later;
        let extending = if self.first & other.first != 0 { later } else { self.extending | other.extending };
        Self {
            may_be_empty: self.may_be_empty || other.may_be_empty,
            first: self.first | other.first,
            later,
            extending,
        }
    }

    fn repeated(self, repeat: Repeat) -> Self {
        let shape = match repeat.most {
            Some(1) => self,
            Some(most) if most == repeat.least => self.then(self),
            _ => self.then(self.or(Self::EMPTY)),
        };
        if repeat.least == 0 { shape.or(Self::EMPTY) } else { shape }
    }
}

/// The shape of each rule, found by repeating until nothing changes.
fn shapes(rules: &[Rule]) -> Option<Vec<Shape>> {
    let mut shapes = vec![Shape::default(); rules.len()];
    for _ in 0..MAX_PASSES {
        let before = shapes.clone();
        for index in (0..rules.len()).chain((0..rules.len()).rev()) {
            let of_sequence = |items: &Vec<Item>| {
                items.iter().map(|item| Shape::of(item, &shapes)).fold(Shape::EMPTY, Shape::then)
            };
            shapes[index] = rules[index].iter().map(of_sequence).fold(Shape::default(), Shape::or);
        }
        if shapes == before {
            return Some(shapes);
        }
    }
    None
}

/// The characters that can follow each rule and each single character, outside terminals.
#[derive(Default)]
struct Followers {
    of_rules: HashMap<usize, CharSet>,
    of_characters: HashMap<CharSet, CharSet>,
}

impl Followers {
    fn of(rules: &[Rule], root: usize, shapes: &[Shape], is_terminal: &[bool]) -> Option<Self> {
        let mut followers = Self::default();
        followers.of_rules.insert(root, 0);
        let mut pending = vec![root];
        let mut visits_left = MAX_PASSES * rules.iter().flatten().flatten().count();
        while let Some(index) = pending.pop() {
            for sequence in &rules[index] {
                visits_left = visits_left.checked_sub(sequence.len())?;
                let mut next = followers.of_rules[&index];
                for item in sequence.iter().rev() {
                    if let Some(changed) = followers.add(item, next, shapes)
                        && !is_terminal[changed]
                    {
                        pending.push(changed);
                    }
                    let shape = Shape::of(item, shapes);
                    next = if shape.may_be_empty { next | shape.first } else { shape.first };
                }
            }
        }
        Some(followers)
    }

    /// Records that `next` can follow `item`. Returns the index of the rule whose followers this changes, if any.
    fn add(&mut self, item: &Item, mut next: CharSet, shapes: &[Shape]) -> Option<usize> {
        match item {
            Item::Text(text) => {
                for set in text.chars().rev().map(|one| char_set(one, one)) {
                    *self.of_characters.entry(set).or_default() |= next;
                    next = set;
                }
            }
            Item::Class(_, set) => *self.of_characters.entry(*set).or_default() |= next,
            Item::Tokens(_) => {}
            Item::Rule(index, repeat) => {
                let again = if repeat.most == Some(1) { 0 } else { shapes[*index].first };
                let known = self.of_rules.get(index).copied();
                let all = known.unwrap_or(0) | next | again;
                self.of_rules.insert(*index, all);
                return (known != Some(all)).then_some(*index);
            }
        }
        None
    }
}
