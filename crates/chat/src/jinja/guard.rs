//! The guards that [`compile`](super::compile) puts into a template, as filters that no template can name.
//!
//! They keep two rules. Every value that is made is [settled](settle), so none is too deep or too large
//! to walk, print or drop. And work that grows with its operands is paid for in steps before it is done.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::cost::{ITEM, Made, pay, price, read, settle, skim};
use super::{invalid, namespace};

type Check = fn(&State, &[Value]) -> Result<(), Error>;
type Call = fn(&mut State, &str, &[Value]) -> Result<Value, Error>;

/// Guards that run before an instruction, and take the steps that its operands will cost.
const CHECKS: &[(&str, Check)] = &[
    ("@read", |state, operands| operands.iter().try_for_each(|operand| read(state, operand))),
    // The interpreter itself charges for joining texts.
    ("@print", |state, pair| pair.iter().filter(|it| is_object(it)).try_for_each(|it| read(state, it))),
    ("@compare", |state, pair| match (pair[0].as_str(), pair[1].as_str()) {
        (Some(left), Some(right)) => pay(state, left.len().min(right.len())),
        _ if pair.iter().all(is_object) => pair.iter().try_for_each(|operand| read(state, operand)),
        _ => Ok(()),
    }),
    ("@search", |state, pair| match pair[1].kind() {
        ValueKind::Map | ValueKind::String => read(state, &pair[0]),
        _ => read(state, &pair[1]),
    }),
    ("@index", |state, pair| pay(state, pair[0].as_str().map_or(0, str::len)).and(read(state, &pair[1]))),
    ("@iterate", |state, operands| pay(state, skim(&operands[0]))),
    ("@slice", |state, operands| match operands[0].as_str() {
        Some(text) => pay(state, text.len()),
        None => pay(state, ITEM.saturating_mul(operands[0].len().unwrap_or(0))),
    }),
];

/// Guards that replace an instruction. Each receives the name that the instruction holds, and its operands.
const CALLS: &[(&str, Call)] = &[
    ("@filter", filter),
    ("@test", |state, name, operands| {
        operands.iter().try_for_each(|operand| read(state, operand))?;
        state.perform_test(name, operands).map(Value::from).map_err(|error| named(error, name))
    }),
    ("@method", |state, name, operands| {
        if name == "cycle" && operands.len() == 1 {
            return Err(invalid("cycle: there is nothing to cycle through".to_owned()));
        }
        pay(state, price(name, &operands[0], &operands[1..])?)?;
        operands[0].call_method(state, name, &operands[1..])
    }),
    ("@function", |state, name, operands| {
        let function = state.lookup(name).ok_or_else(|| named(ErrorKind::UnknownFunction.into(), name))?;
        call(state, &function, operands)
    }),
    ("@object", |state, _, operands| call(state, &operands[0], &operands[1..])),
    ("@assign", |_, name, pair| namespace::assign(&pair[1], name, &pair[0]).map(|()| Value::UNDEFINED)),
];

pub(super) fn install(environment: &mut Environment) {
    for &(guard, check) in CHECKS {
        environment.add_filter(guard, move |state: &State, operands: &Value| -> Result<Value, Error> {
            let operands = items(operands)?;
            check(state, &operands)?;
            // Unpacking leaves the first item on top.
            Ok(operands.into_iter().rev().collect())
        });
    }
    for &(guard, call) in CALLS {
        environment.add_filter(guard, move |state: &mut State, operands: &Value, name: &str| {
            call(state, name, &items(operands)?).and_then(|result| settle(state, result, Made::Whole))
        });
    }
    environment.add_filter("@settle", |state: &mut State, made: &Value| {
        settle(state, made.get_item_by_index(0)?, Made::Outermost).map(|value| vec![value])
    });
    // The cost of these cannot be estimated from their operands.
    environment.remove_global("debug");
    environment.remove_filter("pprint");
    environment.remove_filter("chain");
}

fn filter(state: &mut State, name: &str, operands: &[Value]) -> Result<Value, Error> {
    let subject = &operands[0];
    let arguments = &operands[1..];
    pay(state, price(name, subject, arguments)?)?;
    match (name, arguments.first().and_then(Value::as_str)) {
        ("map", Some(inner)) if inner == "map" || inner.starts_with('@') => {
            Err(invalid(format!("map: it cannot apply `{inner}`")))
        }
        // minijinja's `map` would call the inner filter without a guard.
        ("map", Some(inner)) => {
            let apply = |item| {
                let result = filter(state, inner, &[&[item], &arguments[1..]].concat())?;
                let result = settle(state, result, Made::Whole)?;
                read(state, &result).map(|()| result)
            };
            subject.try_iter()?.map(apply).collect()
        }
        _ => {
            if name == "sort" {
                check_sort_keys(state, subject, arguments)?;
            }
            state.apply_filter(name, operands).map_err(|error| named(error, name))
        }
    }
}

/// Checks that every item has the sort key. One without it would equal every other, and sorting would panic.
fn check_sort_keys(state: &mut State, subject: &Value, arguments: &[Value]) -> Result<(), Error> {
    let keys = arguments.last().and_then(|options| options.get_attr("attribute").ok()).unwrap_or_default();
    for key in keys.as_str().into_iter().flat_map(|keys| keys.split(',')) {
        let options = Kwargs::from_iter([("attribute", Value::from(key.trim()))]);
        state.apply_filter("map", &[subject.clone(), options.into()])?;
    }
    Ok(())
}

fn call(state: &mut State, function: &Value, arguments: &[Value]) -> Result<Value, Error> {
    // A macro has the kind `Map`, and its own instructions are guarded.
    if function.kind() != ValueKind::Map {
        arguments.iter().try_for_each(|argument| read(state, argument))?;
    }
    function.call(state, arguments)
}

fn named(error: Error, name: &str) -> Error {
    match error.kind() {
        kind @ (ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::UnknownFunction) => {
            Error::new(kind, name.to_owned())
        }
        _ => error,
    }
}

fn items(list: &Value) -> Result<Vec<Value>, Error> {
    Ok(list.try_iter()?.collect())
}

fn is_object(value: &Value) -> bool {
    value.as_object().is_some()
}
