//! Validates a whole JSON value against a schema that the token masks enforce only in part.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::OnceLock;

use serde_json::Value;

use super::pattern::Search;
use super::schema::{ENFORCED_FORMATS, UNSUPPORTED, is_never};
use super::schema_limits::{items, members, resolve};
use crate::{Error, Grammar, GrammarCompiler, Matcher, TokenBytes};

/// The most pairs of a value and a subschema that one validation may compare.
const MAX_STEPS: usize = 1_000_000;
/// The most steps of backtracking for the patterns of all the values in one text.
pub(super) const MAX_BACKTRACKS: usize = 10_000_000;
/// The most subschemas inside each other, which bounds the stack.
const MAX_DEPTH: usize = 256;

/// The keywords that the token masks may have let a value break.
const RELAXED: [&str; 4] = ["oneOf", "uniqueItems", "propertyNames", "pattern"];

/// Validates the values of one schema.
pub(super) struct Validator {
    /// What the value is, such as "the answer".
    pub subject: String,
    pub schema: Value,
}

impl Validator {
    pub fn validate(&self, text: &[u8], backtracks_left: &mut usize) -> Result<(), Error> {
        let mut walk =
            Walk { root: &self.schema, patterns: HashMap::new(), backtracks_left, steps: 0, depth: 0 };
        let outcome = match serde_json::from_slice(text) {
            Ok(value) => walk.check(&value, &self.schema),
            Err(cause) => Err(Fault::Undecided(cause.to_string())),
        };
        let problem = match outcome {
            Ok(()) => return Ok(()),
            Err(Fault::Broken { keyword, path }) => {
                format!(
                    "breaks its schema's `{keyword}` at ${path}; try again, or state the rule in the prompt"
                )
            }
            Err(Fault::Undecided(cause)) => format!("could not be validated: {cause}"),
        };
        Err(Error::SchemaBroken(format!("{} {problem}", self.subject)))
    }
}

enum Fault {
    /// The value at `path`, such as `.tags[0]`, breaks `keyword`.
    Broken { keyword: String, path: String },
    /// The validation itself failed, for this reason.
    Undecided(String),
}

impl Fault {
    fn broken(keyword: &str) -> Self {
        Self::Broken { keyword: keyword.to_owned(), path: String::new() }
    }

    /// The same fault, as seen from the value that leads to it by `step`.
    fn within(mut self, step: &str) -> Self {
        if let Self::Broken { path, .. } = &mut self {
            path.insert_str(0, step);
        }
        self
    }
}

/// The state of one validation.
struct Walk<'a> {
    root: &'a Value,
    patterns: HashMap<&'a str, Search>,
    backtracks_left: &'a mut usize,
    steps: usize,
    depth: usize,
}

impl<'a> Walk<'a> {
    fn check(&mut self, value: &Value, schema: &'a Value) -> Result<(), Fault> {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.depth == MAX_DEPTH {
            return Err(Fault::Undecided("it exceeds the limit on work; simplify the schema".into()));
        }
        if *schema == false || is_never(schema) {
            return Err(Fault::broken("false"));
        }
        self.depth += 1;
        let outcome = self.check_keywords(value, schema).and_then(|()| self.check_children(value, schema));
        self.depth -= 1;
        outcome
    }

    fn check_keywords(&mut self, value: &Value, schema: &'a Value) -> Result<(), Fault> {
        for (keyword, argument) in members(schema) {
            let holds = match (keyword.as_str(), value, argument) {
                ("$ref", _, Value::String(reference)) => {
                    let unresolved = || Fault::Undecided(format!("`$ref` cannot follow {reference}"));
                    self.check(value, resolve(self.root, reference).ok_or_else(unresolved)?)?;
                    true
                }
                ("allOf", _, Value::Array(all)) => {
                    all.iter().try_for_each(|part| self.check(value, part))?;
                    true
                }
                ("anyOf", _, Value::Array(choices)) => self.count_matches(value, choices, 1)? == 1,
                ("oneOf", _, Value::Array(choices)) => self.count_matches(value, choices, 2)? == 1,
                ("pattern", Value::String(text), Value::String(source)) => self.is_match(source, text)?,
                ("propertyNames", Value::Object(object), _) => {
                    let check_name = |name: &String| self.check(&name.as_str().into(), argument);
                    match object.keys().try_for_each(check_name) {
                        Ok(()) => true,
                        Err(Fault::Broken { .. }) => false,
                        Err(undecided) => return Err(undecided),
                    }
                }
                (keyword, ..) if UNSUPPORTED.contains(&keyword) => {
                    return Err(Fault::Undecided(format!("`{keyword}` is not supported")));
                }
                (keyword, ..) => simple_keyword_holds(keyword, argument, value, schema),
            };
            if !holds {
                return Err(Fault::broken(keyword));
            }
        }
        Ok(())
    }

    /// Checks the items of an array, or the properties of an object.
    fn check_children(&mut self, value: &Value, schema: &'a Value) -> Result<(), Fault> {
        // Drafts before 2020 write a tuple as a list in `items`.
        let (tuple, other_items) = match &schema["items"] {
            tuple @ Value::Array(_) => (tuple, &schema["additionalItems"]),
            other_items => (&schema["prefixItems"], other_items),
        };
        for (index, item) in items(value).enumerate() {
            let item_schema = tuple.get(index).unwrap_or(other_items);
            self.check(item, item_schema).map_err(|fault| fault.within(&format!("[{index}]")))?;
        }
        for (name, property) in members(value) {
            let mut schemas = Vec::from_iter(schema["properties"].get(name));
            for (source, matched) in members(&schema["patternProperties"]) {
                if self.is_match(source, name)? {
                    schemas.push(matched);
                }
            }
            if schemas.is_empty() {
                schemas.push(&schema["additionalProperties"]);
            }
            for property_schema in schemas {
                self.check(property, property_schema).map_err(|fault| fault.within(&format!(".{name}")))?;
            }
        }
        Ok(())
    }

    /// How many of `choices` allow `value`, up to `enough`. If none does, and one fails on a relaxed keyword,
    /// that fault is returned, because it says more than the union's own.
    fn count_matches(&mut self, value: &Value, choices: &'a [Value], enough: usize) -> Result<usize, Fault> {
        let mut count = 0;
        let mut telling = None;
        for choice in choices {
            match self.check(value, choice) {
                Ok(()) => count += 1,
                Err(Fault::Broken { keyword, path }) if RELAXED.contains(&keyword.as_str()) => {
                    telling = Some(Fault::Broken { keyword, path });
                }
                Err(Fault::Broken { .. }) => {}
                Err(undecided) => return Err(undecided),
            }
            if count == enough {
                break;
            }
        }
        telling.filter(|_| count == 0).map_or(Ok(count), Err)
    }

    fn is_match(&mut self, source: &'a str, text: &str) -> Result<bool, Fault> {
        let undecided = |cause: String| Fault::Undecided(format!("`pattern` {source}: {cause}"));
        let search = match self.patterns.entry(source) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Search::new(source).map_err(undecided)?),
        };
        search.is_match(text, self.backtracks_left).map_err(undecided)
    }
}

/// Whether `value` satisfies a keyword that has no subschema. An annotation always holds.
fn simple_keyword_holds(keyword: &str, argument: &Value, value: &Value, schema: &Value) -> bool {
    let bound = argument.as_f64();
    let at_least = |count: usize| bound.is_none_or(|bound| count as f64 >= bound);
    let at_most = |count: usize| bound.is_none_or(|bound| count as f64 <= bound);
    match (keyword, value) {
        ("type", _) => has_type(value, argument) || items(argument).any(|name| has_type(value, name)),
        ("const", _) => is_equal(value, argument),
        ("enum", _) => items(argument).any(|choice| is_equal(value, choice)),
        ("format", Value::String(_)) => has_format(value, argument),
        ("minLength", Value::String(text)) => at_least(text.chars().count()),
        ("maxLength", Value::String(text)) => at_most(text.chars().count()),
        ("minItems", Value::Array(list)) => at_least(list.len()),
        ("maxItems", Value::Array(list)) => at_most(list.len()),
        ("uniqueItems", Value::Array(list)) if *argument == true => {
            list.iter().map(canonical).collect::<HashSet<_>>().len() == list.len()
        }
        ("minProperties", Value::Object(object)) => at_least(object.len()),
        ("maxProperties", Value::Object(object)) => at_most(object.len()),
        ("required", Value::Object(object)) => {
            items(argument).filter_map(Value::as_str).all(|name| object.contains_key(name))
        }
        _ => {
            let (Some(number), Some(bound)) = (value.as_f64(), bound) else { return true };
            match keyword {
                // Draft 4 makes a bound exclusive with a flag beside it.
                "minimum" if schema["exclusiveMinimum"] == true => number > bound,
                "maximum" if schema["exclusiveMaximum"] == true => number < bound,
                "minimum" => number >= bound,
                "maximum" => number <= bound,
                "exclusiveMinimum" => number > bound,
                "exclusiveMaximum" => number < bound,
                "multipleOf" => {
                    // Decimals such as 0.1 are rounded in binary, and so is the quotient.
                    let quotient = number / bound;
                    (quotient - quotient.round()).abs() <= 4.0 * f64::EPSILON * quotient.abs()
                }
                _ => true,
            }
        }
    }
}

fn has_type(value: &Value, name: &Value) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number"
                || (name == "integer" && number.as_f64().is_some_and(|number| number.fract() == 0.0))
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

fn is_equal(value: &Value, other: &Value) -> bool {
    if value.is_string() || other.is_string() { value == other } else { canonical(value) == canonical(other) }
}

/// A text that is the same for equal values: `1.0` equals `1`, and the order of properties does not matter.
fn canonical(value: &Value) -> String {
    match value {
        // Adding zero turns -0 into 0.
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(list) => format!("[{}]", list.iter().map(canonical).collect::<Vec<_>>().join(",")),
        Value::Object(object) => {
            let sorted: BTreeSet<String> =
                object.iter().map(|(name, member)| format!("{name:?}:{}", canonical(member))).collect();
            format!("{{{}}}", Vec::from_iter(sorted).join(","))
        }
        _ => value.to_string(),
    }
}

/// Whether the string `value` has `format`. llguidance keeps its patterns for formats private, so this function
/// runs the format's grammar over a vocabulary of single bytes.
fn has_format(value: &Value, format: &Value) -> bool {
    const EOS: u32 = 256;
    static MATCHERS: [OnceLock<Matcher>; ENFORCED_FORMATS.len()] =
        [const { OnceLock::new() }; ENFORCED_FORMATS.len()];
    let Some(index) = ENFORCED_FORMATS.iter().position(|known| format == known) else { return true };
    let compile = || {
        let bytes: Vec<u8> = (0..=u8::MAX).collect();
        let tokens = bytes.chunks(1).map(TokenBytes::Text).chain([TokenBytes::Special(b"<eos>")]);
        let grammar = Grammar::JsonSchema(serde_json::json!({"type": "string", "format": format}));
        let compiler = GrammarCompiler::new(tokens, &[EOS]).expect("the vocabulary has its EOS token");
        compiler.compile(&grammar).expect("llguidance knows the format")
    };
    // Only a whole string of the format can take the closing quote.
    let mut matcher = MATCHERS[index].get_or_init(compile).clone();
    value.to_string().bytes().all(|byte| matcher.accept(byte.into()).is_ok())
}
