//! Estimates the size of template values and the cost of operations on them, both in bytes.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::{invalid, namespace};

/// The largest size of a value. A part counts as often as it occurs, even if it is stored once.
pub(super) const MAX_BYTES: usize = 32 << 20;
/// The most bytes of values and output that one rendering may make in all. A long conversation gets more
/// steps, but no more memory.
const MAX_ALLOCATED_BYTES: usize = 256 << 20;
/// The deepest nesting of a value. No request that parses as JSON is this deep.
const MAX_DEPTH: usize = 160;
/// The bytes counted for each item of a list or a map.
pub(super) const ITEM: usize = 32;
/// The bytes counted for a float: the longest text that one prints as.
const FLOAT: usize = 330;
/// The bytes of work that count as one step. minijinja uses the same rate.
const BYTES_PER_STEP: usize = 64;

pub(super) fn too_large() -> Error {
    invalid(format!("a value would be over the limit of {MAX_BYTES} bytes"))
}

#[derive(Default)]
struct Weight {
    bytes: usize,
    items: usize,
}

impl Weight {
    fn of(values: &[Value], depth: usize) -> Result<Self, Error> {
        let mut weight = Self::default();
        values.iter().try_for_each(|value| weight.add(value, depth))?;
        Ok(weight)
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("a value would be over {MAX_DEPTH} levels deep")));
        }
        let is_float = value.is_number() && !value.is_integer();
        self.bytes += if is_float { FLOAT } else { value.as_str().map_or(0, str::len) };
        if self.bytes > MAX_BYTES {
            return Err(too_large());
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        if depth > 0 {
            namespace::check_constant(value)?;
        }
        let mut add = |item: Value| {
            self.bytes += ITEM;
            self.items += 1;
            self.add(&item, depth + 1)
        };
        if value.kind() == ValueKind::Map {
            object
                .try_iter_pairs()
                .into_iter()
                .flatten()
                .try_for_each(|(key, item)| [key, item].into_iter().try_for_each(&mut add))
        } else {
            object.try_iter().into_iter().flatten().try_for_each(add)
        }
    }
}

/// The bytes of all the values and output that a rendering has made, including those that it has freed.
struct Allocated(usize);

/// Takes the steps for an operation on `bytes`, and checks that a result of that size would fit in memory.
pub(super) fn pay(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel((bytes / BYTES_PER_STEP) as u64)?;
    check_memory(state, bytes)
}

/// Counts `bytes` of a new value or of output towards the memory limit.
pub(super) fn allocate(state: &mut State, bytes: usize) -> Result<(), Error> {
    check_memory(state, bytes)?;
    state.get_or_insert_extension(Allocated(0)).0 += bytes;
    Ok(())
}

fn check_memory(state: &State, more: usize) -> Result<(), Error> {
    let allocated = state.get_extension::<Allocated>().map_or(0, |allocated| allocated.0);
    if more > MAX_ALLOCATED_BYTES - allocated {
        return Err(invalid(format!("it needs over {MAX_ALLOCATED_BYTES} bytes of memory")));
    }
    Ok(())
}

/// Takes the steps for traversing all of `value`.
pub(super) fn read(state: &State, value: &Value) -> Result<(), Error> {
    pay(state, Weight::of(std::slice::from_ref(value), 0)?.bytes)
}

/// Which parts of a new value took memory to make.
#[derive(Clone, Copy)]
pub(super) enum Made {
    /// Only the string or container itself, as in a slice or a list literal. Its items existed before.
    Outermost,
    /// Possibly all of it, as in the result of a filter.
    Whole,
}

/// Holds a new value to the limits. A lazy one becomes a list, because it could hide a chain of any length.
pub(super) fn settle(state: &mut State, value: Value, made: Made) -> Result<Value, Error> {
    let weight = Weight::of(std::slice::from_ref(&value), 0)?;
    pay(state, ITEM * weight.items)?;
    let value: Value = if value.kind() == ValueKind::Iterable { value.try_iter()?.collect() } else { value };
    let bytes = match made {
        Made::Outermost if value.as_object().is_some() => ITEM * value.len().unwrap_or(0),
        _ => weight.bytes,
    };
    allocate(state, bytes)?;
    Ok(value)
}

/// The cost of starting to iterate over `value`, which counts a string's characters or copies a map's keys.
pub(super) fn skim(value: &Value) -> usize {
    match value.as_str() {
        Some(text) => text.len(),
        None if value.kind() == ValueKind::Map => ITEM * value.len().unwrap_or(0),
        None => 0,
    }
}

/// A bound on the time and memory that the filter or method `name` takes, beyond what minijinja charges first.
pub(super) fn price(name: &str, subject: &Value, arguments: &[Value]) -> Result<usize, Error> {
    let given = Weight::of(arguments, 1)?.bytes;
    if matches!(name, "length" | "default" | "d" | "get" | "first" | "last") {
        return Ok(skim(subject) + given);
    }
    let weight = Weight::of(std::slice::from_ref(subject), 0)?.bytes;
    let text = subject.as_str().unwrap_or_default();
    let length = text.len().max(subject.len().unwrap_or(0));
    let (times, each) = match name {
        "replace" => replacements(subject, weight, arguments, given),
        "startswith" | "endswith" | "find" | "rfind" | "count" | "tojson" | "indent" => (0, 0),
        "split" | "splitlines" | "lines" => (pieces(subject, arguments.first()), 4 * ITEM),
        "format" => (text.matches(['{', '%']).count(), given.saturating_add(widest_field(text))),
        // Each item may be compared with the largest one, or added to the total so far.
        "sort" | "dictsort" | "groupby" | "unique" | "min" | "max" => (length + given, weight + given),
        "sum" if !arguments.is_empty() => (length, weight + given),
        "batch" | "slice" => (length.saturating_add(arguments.first().map_or(0, count)), 4 * ITEM + given),
        // Each item or character may be combined with all the arguments.
        _ => (length, given),
    };
    Ok(times.saturating_mul(each).saturating_add(weight + given))
}

/// Bounds on how many replacements `replace` makes, and on the bytes of each.
fn replacements(subject: &Value, weight: usize, arguments: &[Value], given: usize) -> (usize, usize) {
    // An operand that is not a string is printed first, with escapes.
    let printed = |weight: usize| weight.saturating_mul(8).saturating_add(2 * ITEM);
    let argument = |index: usize| arguments.get(index).and_then(Value::as_str);
    let times = match (subject.as_str(), argument(0)) {
        (Some(text), Some(pattern)) => text.matches(pattern).count(),
        _ => printed(weight),
    };
    (times, argument(1).map_or(printed(given), str::len))
}

fn count(value: &Value) -> usize {
    value.as_usize().unwrap_or(0)
}

/// The most pieces that splitting can give.
fn pieces(subject: &Value, separator: Option<&Value>) -> usize {
    match (subject.as_str(), separator.and_then(Value::as_str)) {
        (Some(text), Some(separator)) => text.matches(separator).count(),
        (Some(text), None) => text.matches(char::is_whitespace).count(),
        (None, _) => 0,
    }
}

/// The most bytes that a width or a precision asks for, in a format of either of Python's kinds.
fn widest_field(format: &str) -> usize {
    let fields = format.split(['{', '%']).skip(1);
    // A brace that is followed by an alignment is the fill, and does not close the field.
    let fields = fields.map(|rest| match rest.split_once('}') {
        Some((field, after)) if !after.starts_with(['<', '>', '^']) && !field.contains('[') => field,
        _ => rest,
    });
    let numbers =
        fields.flat_map(|field| field.split(|it: char| !it.is_ascii_digit())).filter(|it| !it.is_empty());
    numbers.map(|digits| digits.parse().unwrap_or(usize::MAX).saturating_mul(4)).max().unwrap_or(0)
}
