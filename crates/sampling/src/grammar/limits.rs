//! Limits on the size of a grammar, on the work of compiling it, and on the work of computing one token mask.
//!
//! The limits count work and never time, so a grammar passes or fails in the same way on every machine.

use llguidance::api::ParserLimits;

use super::intersections;
use super::schema_limits::{self, MAX_INTERSECTED_PATTERNS};
use crate::Error;

/// The most objects, rules and groups in a grammar. llguidance follows references by recursion, so this limit
/// bounds the stack that compiling needs.
const MAX_NODES: usize = 30_000;
/// The most bytes in a pattern, in a Lark grammar, or in all the patterns of a schema. Each byte may take 400
/// bytes of memory to compile.
pub(super) const MAX_PATTERN_BYTES: usize = 1 << 20;
/// The most alternatives in a Lark grammar. The time to compile a rule grows with the square of their number.
const MAX_ALTERNATIVES: usize = 100_000;
/// The most `&` operators in a Lark grammar that counts as cheap. The work of intersecting patterns can double
/// with each of them, and llguidance's fuel does not bound that work.
const MAX_CHEAP_INTERSECTIONS: usize = 8;

/// The fuel for building the lexer, in llguidance's steps.
const LEXER_FUEL: u64 = 1_000_000;
const CHEAP_LEXER_FUEL: u64 = 100_000;

/// The most Earley items (partly matched rules) that the parser may make for one mask.
const MAX_MASK_ITEMS: usize = 50_000;
/// The same limit for GBNF, which may have to be parsed a character at a time along every token.
const MAX_GBNF_MASK_ITEMS: usize = 5_000_000;
/// The most Earley items at one position of the text. The work at a position grows with their square, or
/// with their cube if the grammar is ambiguous.
const MAX_ROW_ITEMS: usize = 2_000;
/// The most steps that the lexer may take for one mask.
const MAX_MASK_LEXER_STEPS: u64 = 200_000;

/// How much work compiling a grammar may take. The limits on each mask are the same for both values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    Cheap,
    Full,
}

/// The work that llguidance may spend on compiling a grammar, and on each of its masks.
pub(super) fn parser_limits(effort: Effort, has_gbnf: bool) -> ParserLimits {
    ParserLimits {
        initial_lexer_fuel: if effort == Effort::Cheap { CHEAP_LEXER_FUEL } else { LEXER_FUEL },
        max_items_in_row: MAX_ROW_ITEMS,
        step_max_items: if has_gbnf { MAX_GBNF_MASK_ITEMS } else { MAX_MASK_ITEMS },
        step_lexer_fuel: MAX_MASK_LEXER_STEPS,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Refuses a Lark grammar that would take too much time, memory or stack to compile.
pub(super) fn check_lark(source: &str, effort: Effort) -> Result<(), Error> {
    check_source(source)?;
    check_alternatives(source)?;
    for (at, keyword) in source.match_indices("%json") {
        let inline = &source[at + keyword.len()..];
        if let Some(Ok(schema)) = serde_json::Deserializer::from_str(inline).into_iter().next() {
            schema_limits::check(&schema, effort)?;
        }
    }
    at_most(intersections::most_patterns(source), MAX_INTERSECTED_PATTERNS, "patterns for one string")?;
    if effort == Effort::Cheap && source.matches('&').count() > MAX_CHEAP_INTERSECTIONS {
        return Err(Error::GrammarTooCostly);
    }
    Ok(())
}

pub(super) fn check_rule_count(rules: usize) -> Result<(), Error> {
    at_most(rules, MAX_NODES, "rules and groups")
}

pub(super) fn check_alternatives(source: &str) -> Result<(), Error> {
    at_most(source.matches('|').count(), MAX_ALTERNATIVES, "alternatives")
}

pub(super) fn check_source(source: &str) -> Result<(), Error> {
    check_depth(source)?;
    at_most(source.len(), MAX_PATTERN_BYTES, "bytes")
}

/// Counts lines and opening brackets, which bound how deep a chain of references and nesting can go.
pub(super) fn check_depth(source: &str) -> Result<(), Error> {
    at_most(source.matches(['\n', '(', '[', '{']).count(), MAX_NODES, "objects, rules and groups")
}

pub(super) fn at_most(count: usize, limit: usize, what: &str) -> Result<(), Error> {
    if count > limit {
        return Err(Error::Grammar(format!("it has more than {limit} {what}; simplify it")));
    }
    Ok(())
}
