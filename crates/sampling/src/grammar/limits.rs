//! Limits on the size of a grammar, and on the work of computing one token mask.
//!
//! The limits count work and never time, so a grammar passes or fails in the same way on every machine.

use std::collections::HashSet;

use llguidance::api::ParserLimits;
use serde_json::Value;

use crate::{Error, Grammar};

/// The most objects, rules and groups in a grammar. llguidance follows references by recursion, so this limit
/// bounds the stack that compiling needs.
const MAX_NODES: usize = 30_000;
/// The most bytes in one schema, pattern or Lark grammar. Each byte may take 400 bytes of memory to compile.
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// The most alternatives in a Lark grammar. The time to compile a rule grows with the square of their number.
const MAX_ALTERNATIVES: usize = 100_000;
/// The most properties in one object. The time to compile an object grows with the square of their number.
const MAX_PROPERTIES: usize = 5_000;
/// The most consecutive optional properties. Any one of them may come next, so a longer run always exceeds
/// [`MAX_ROW_ITEMS`].
const MAX_OPTIONAL_RUN: usize = 1_000;

/// The most Earley items (partly matched rules) that the parser may make for one mask.
const MAX_MASK_ITEMS: usize = 50_000;
/// The most Earley items at one position of the text. The work at a position grows with their square, or
/// with their cube if the grammar is ambiguous.
const MAX_ROW_ITEMS: usize = 2_000;
/// How many items a position may have beyond those that the size of a Lark grammar explains. Only ambiguity
/// and right recursion make more, and they add to them with every token.
const SPARE_ROW_ITEMS: usize = 500;
/// The most steps that the lexer may take for one mask.
const MAX_MASK_LEXER_STEPS: u64 = 200_000;

/// The work that llguidance may spend on each mask of `grammar`.
pub(super) fn parser_limits(grammar: &Grammar) -> ParserLimits {
    ParserLimits {
        max_items_in_row: MAX_ROW_ITEMS.min(SPARE_ROW_ITEMS + expected_row_items(grammar)),
        step_max_items: MAX_MASK_ITEMS,
        step_lexer_fuel: MAX_MASK_LEXER_STEPS,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// A generous estimate of the items at one position, if the grammar is neither ambiguous nor right-recursive.
fn expected_row_items(grammar: &Grammar) -> usize {
    match grammar {
        Grammar::JsonSchema(_) => MAX_ROW_ITEMS,
        Grammar::Regex(_) => 1,
        Grammar::Lark(source) => source.len(),
        Grammar::Composed(source, parts) => {
            source.len() + parts.iter().map(expected_row_items).sum::<usize>()
        }
    }
}

/// Refuses a grammar that would take too much time, memory or stack to compile.
pub(super) fn check_size(grammar: &Grammar) -> Result<(), Error> {
    match grammar {
        Grammar::JsonSchema(schema) => {
            check_source(&schema.to_string())?;
            at_most(count_properties(schema)?, MAX_NODES, "properties")
        }
        Grammar::Regex(source) => check_source(source),
        Grammar::Lark(source) => {
            check_source(source)?;
            at_most(source.matches('|').count(), MAX_ALTERNATIVES, "alternatives")
        }
        Grammar::Composed(source, parts) => {
            check_depth(source)?;
            parts.iter().try_for_each(check_size)
        }
    }
}

fn check_source(source: &str) -> Result<(), Error> {
    check_depth(source)?;
    at_most(source.len(), MAX_SOURCE_BYTES, "bytes")
}

/// Lines and opening brackets bound how deep a chain of references and nesting can go.
fn check_depth(source: &str) -> Result<(), Error> {
    at_most(source.matches(['\n', '(', '[', '{']).count(), MAX_NODES, "objects, rules and groups")
}

/// Counts the properties of all the objects that `schema` describes, and checks those of each object.
fn count_properties(schema: &Value) -> Result<usize, Error> {
    match schema {
        Value::Array(items) => items.iter().map(count_properties).sum(),
        Value::Object(keywords) => {
            let nested: usize = keywords.values().map(count_properties).sum::<Result<_, _>>()?;
            Ok(nested + count_own_properties(schema)?)
        }
        _ => Ok(0),
    }
}

fn count_own_properties(schema: &Value) -> Result<usize, Error> {
    let required = schema["required"].as_array().into_iter().flatten();
    let required: HashSet<&str> = required.filter_map(Value::as_str).collect();
    let mut count = required.len();
    let mut optional_run = 0;
    for (name, _) in schema["properties"].as_object().into_iter().flatten() {
        if required.contains(name.as_str()) {
            optional_run = 0;
        } else {
            count += 1;
            optional_run += 1;
            at_most(optional_run, MAX_OPTIONAL_RUN, "optional properties in a row")?;
        }
    }
    at_most(count, MAX_PROPERTIES, "properties in one object")?;
    Ok(count)
}

fn at_most(count: usize, limit: usize, what: &str) -> Result<(), Error> {
    if count > limit {
        return Err(Error::Grammar(format!("it has more than {limit} {what}; simplify it")));
    }
    Ok(())
}
