//! Limits on a JSON Schema, which count only the parts that are costly to compile.
//!
//! Literal text, such as the strings of an `enum`, is cheap. A definition that nothing refers to is never compiled.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

use super::limits::{Effort, MAX_PATTERN_BYTES, at_most, check_depth};
use crate::Error;

const MAX_SCHEMA_BYTES: usize = 4 << 20;
const MAX_VALUES: usize = 500_000;
/// The most properties in all the objects of a schema.
const MAX_TOTAL_PROPERTIES: usize = 30_000;
/// The most properties in one object. The time to compile an object grows with the square of their number.
const MAX_PROPERTIES: usize = 5_000;
/// The most consecutive optional properties. Any one of them may come next, so a longer run always exceeds the
/// limit on Earley items at one position.
const MAX_OPTIONAL_RUN: usize = 1_000;
/// The most patterns that one string must match at once. The work of intersecting patterns can double with each
/// of them, and llguidance checks its fuel only afterwards.
pub(super) const MAX_INTERSECTED_PATTERNS: usize = 12;
/// The most subschemas to visit when patterns are counted by property. Past it, the count by depth stands.
const MAX_VISITS: usize = 200_000;

/// Refuses a schema that would take too much time or memory to compile.
pub(super) fn check(schema: &Value, effort: Effort) -> Result<(), Error> {
    let source = schema.to_string();
    check_depth(&source)?;
    at_most(source.len(), MAX_SCHEMA_BYTES, "bytes")?;
    let mut objects = Vec::new();
    at_most(collect_objects(schema, &mut objects), MAX_VALUES, "values")?;

    // Below a nested id, a reference is relative to that subschema instead of the root.
    let has_nested_id =
        objects.iter().skip(1).any(|object| object["$id"].is_string() || object["id"].is_string());
    if !has_nested_id && let Some(used) = used_subschemas(schema) {
        objects = used;
    }

    let mut properties = 0;
    let mut pattern_bytes = 0;
    let mut counter = PatternCounter { root: schema, counted: HashMap::new(), visits: 0 };
    let mut intersected = 0;
    let mut is_over_limit = false;
    for subschema in objects {
        properties += count_properties(subschema)?;
        pattern_bytes += count_pattern_bytes(subschema);
        for count in counter.count(subschema) {
            intersected = intersected.max(usize::from(count));
        }
        is_over_limit = is_over_limit || counter.exceeds_limit(vec![subschema], 0);
    }
    at_most(properties, MAX_TOTAL_PROPERTIES, "properties")?;
    at_most(pattern_bytes, MAX_PATTERN_BYTES, "bytes of patterns")?;
    if is_over_limit {
        at_most(intersected, MAX_INTERSECTED_PATTERNS, "patterns for one string")?;
    }
    if effort == Effort::Cheap && intersected > 1 {
        return Err(Error::GrammarTooCostly);
    }
    Ok(())
}

/// Adds every JSON object in `value` to `objects`, outermost first. Returns the number of values of any type.
fn collect_objects<'a>(value: &'a Value, objects: &mut Vec<&'a Value>) -> usize {
    let nested: usize = match value {
        Value::Array(items) => items.iter().map(|item| collect_objects(item, objects)).sum(),
        Value::Object(members) => {
            objects.push(value);
            members.values().map(|member| collect_objects(member, objects)).sum()
        }
        _ => 0,
    };
    1 + nested
}

/// The subschemas that `root` contains or refers to, without its unused definitions. The result is `None` if a
/// reference is not a plain JSON pointer, because any definition might then be in use.
fn used_subschemas(root: &Value) -> Option<Vec<&Value>> {
    let mut used = Vec::new();
    let mut seen = HashSet::new();
    let mut pending = vec![root];
    while let Some(schema) = pending.pop() {
        if let Value::Array(items) = schema {
            pending.extend(items);
        }
        let Value::Object(keywords) = schema else { continue };
        if !seen.insert(std::ptr::from_ref(schema)) {
            continue;
        }
        used.push(schema);
        for (keyword, value) in keywords {
            match (keyword.as_str(), value) {
                ("$defs" | "definitions", _) => {}
                ("$ref", Value::String(reference)) => pending.push(resolve(root, reference)?),
                ("properties" | "patternProperties", Value::Object(named)) => pending.extend(named.values()),
                _ => pending.push(value),
            }
        }
    }
    Some(used)
}

/// The target of a reference that is a plain JSON pointer into `root`.
pub(super) fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    if reference.contains('%') {
        return None;
    }
    root.pointer(reference.strip_prefix('#')?)
}

/// Counts the properties of the one object that `schema` describes, and checks that object's limits.
fn count_properties(schema: &Value) -> Result<usize, Error> {
    let required: HashSet<&str> = items(&schema["required"]).filter_map(Value::as_str).collect();
    let mut count = required.len();
    let mut optional_run = 0;
    for (name, _) in members(&schema["properties"]) {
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

fn count_pattern_bytes(schema: &Value) -> usize {
    let name_patterns: usize = members(&schema["patternProperties"]).map(|(pattern, _)| pattern.len()).sum();
    name_patterns + schema["pattern"].as_str().map_or(0, str::len)
}

/// The items of `value`, if it is an array.
pub(super) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The members of `value`, if it is an object.
pub(super) fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// For each depth of nesting in a JSON text, the most patterns that one string at that depth may have to match.
/// The last entry also covers all greater depths.
type PatternCounts = [u16; 32];

/// Counts the patterns that `allOf`, `$ref`, `anyOf` and `oneOf` bring together on one string.
struct PatternCounter<'a> {
    root: &'a Value,
    /// The counts of each subschema that has been visited, by its address.
    counted: HashMap<*const Value, PatternCounts>,
    /// How many subschemas `exceeds_limit` has taken apart.
    visits: usize,
}

impl<'a> PatternCounter<'a> {
    /// Whether a value that follows all of `schemas` may hold a string with too many patterns.
    ///
    /// The counts by depth add up the patterns of different properties. Where those counts are over the limit,
    /// this function counts each property apart.
    fn exceeds_limit(&mut self, mut schemas: Vec<&'a Value>, depth: usize) -> bool {
        let mut totals = PatternCounts::default();
        for schema in &schemas {
            add(&mut totals, self.count(schema));
        }
        let is_over = |count: &u16| usize::from(*count) > MAX_INTERSECTED_PATTERNS;
        if !totals.iter().any(is_over) {
            return false;
        }
        if is_over(&totals[0]) || depth == totals.len() {
            return true;
        }

        let mut named: BTreeMap<&str, Vec<&Value>> = BTreeMap::new();
        let mut unnamed = Vec::new();
        while let Some(schema) = schemas.pop() {
            self.visits += 1 + members(&schema["properties"]).count();
            if self.visits > MAX_VISITS {
                return true;
            }
            schemas.extend(["allOf", "anyOf", "oneOf"].iter().flat_map(|keyword| items(&schema[keyword])));
            schemas.extend(schema["$ref"].as_str().and_then(|reference| resolve(self.root, reference)));
            for (name, property) in members(&schema["properties"]) {
                named.entry(name).or_default().push(property);
            }
            unnamed.extend(unnamed_children(schema).filter(|child| child.is_object()));
        }
        self.visits += named.len() * unnamed.len();
        self.visits > MAX_VISITS
            || named.into_values().any(|group| self.exceeds_limit([&group[..], &unnamed].concat(), depth + 1))
            || self.exceeds_limit(unnamed, depth + 1)
    }

    fn count(&mut self, schema: &Value) -> PatternCounts {
        let mut counts = PatternCounts::default();
        if !schema.is_object() {
            return counts;
        }
        if let Some(&known) = self.counted.get(&std::ptr::from_ref(schema)) {
            return known;
        }
        // A schema that refers to itself finds these zeros, which ends the recursion.
        self.counted.insert(schema, counts);

        counts[0] = schema["pattern"].is_string().into();
        let children = members(&schema["properties"]).map(|(_, child)| child).chain(unnamed_children(schema));
        for (depth, count) in self.highest(children).into_iter().enumerate() {
            let deeper = (depth + 1).min(counts.len() - 1);
            counts[deeper] = counts[deeper].max(count);
        }

        // A value must match all of these at once, but only one alternative of an `anyOf` or a `oneOf`.
        let target = schema["$ref"].as_str().and_then(|reference| resolve(self.root, reference));
        for part in items(&schema["allOf"]).chain(target) {
            add(&mut counts, self.count(part));
        }
        add(&mut counts, self.highest(items(&schema["anyOf"])));
        add(&mut counts, self.highest(items(&schema["oneOf"])));

        self.counted.insert(schema, counts);
        counts
    }

    /// The highest count at each depth among `schemas`.
    fn highest<'s>(&mut self, schemas: impl Iterator<Item = &'s Value>) -> PatternCounts {
        let mut highest = PatternCounts::default();
        for schema in schemas {
            for (most, count) in highest.iter_mut().zip(self.count(schema)) {
                *most = count.max(*most);
            }
        }
        highest
    }
}

/// The schemas of the items of an array, and of the properties that `schema` does not name.
fn unnamed_children(schema: &Value) -> impl Iterator<Item = &Value> {
    members(&schema["patternProperties"])
        .map(|(_, child)| child)
        .chain(items(&schema["prefixItems"]))
        .chain(items(&schema["items"]))
        .chain([&schema["items"], &schema["additionalItems"], &schema["additionalProperties"]])
}

fn add(totals: &mut PatternCounts, counts: PatternCounts) {
    for (total, count) in totals.iter_mut().zip(counts) {
        *total = total.saturating_add(count);
    }
}
