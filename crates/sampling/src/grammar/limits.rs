//! Limits on the size of a grammar, on the work of compiling it, and on the work of computing one token mask.
//!
//! The limits count work and never time, so a grammar passes or fails in the same way on every machine.

use llguidance::api::ParserLimits;

use super::schema_limits;
use crate::{Error, Grammar};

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
pub(super) fn parser_limits(effort: Effort) -> ParserLimits {
    ParserLimits {
        initial_lexer_fuel: if effort == Effort::Cheap { CHEAP_LEXER_FUEL } else { LEXER_FUEL },
        max_items_in_row: MAX_ROW_ITEMS,
        step_max_items: MAX_MASK_ITEMS,
        step_lexer_fuel: MAX_MASK_LEXER_STEPS,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Refuses a grammar that would take too much time, memory or stack to compile.
pub(super) fn check(grammar: &Grammar, effort: Effort) -> Result<(), Error> {
    match grammar {
        Grammar::JsonSchema(schema) => schema_limits::check(schema, effort),
        Grammar::Regex(source) => check_source(source),
        Grammar::Lark(source) => {
            check_source(source)?;
            at_most(source.matches('|').count(), MAX_ALTERNATIVES, "alternatives")?;
            if effort == Effort::Cheap && source.matches('&').count() > MAX_CHEAP_INTERSECTIONS {
                return Err(Error::GrammarTooCostly);
            }
            Ok(())
        }
        Grammar::Composed(source, parts) => {
            check_depth(source)?;
            parts.iter().try_for_each(|part| check(part, effort))
        }
    }
}

fn check_source(source: &str) -> Result<(), Error> {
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
