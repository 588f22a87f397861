//! Jinja's `namespace`. minijinja's own can contain itself, and copies its keys whenever it is tested.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ValueOrKwargs};
use minijinja::{Error, Value};

use super::invalid;

#[derive(Debug)]
struct Namespace(Mutex<BTreeMap<Arc<str>, Value>>);

impl Namespace {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<Arc<str>, Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for Namespace {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.entries().get(key.as_str()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.entries().keys().cloned().map(Value::from).collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.entries().len())
    }
}

pub(super) fn new(initial: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let namespace = Value::from_object(Namespace(Mutex::default()));
    let initial = initial.map(ValueOrKwargs::into_value).unwrap_or_default();
    for key in initial.try_iter()? {
        let name = key.as_str().ok_or_else(|| invalid("namespace: a name must be text".to_owned()))?;
        assign(&namespace, name, &initial.get_item(&key)?)?;
    }
    Ok(namespace)
}

pub(super) fn assign(target: &Value, name: &str, value: &Value) -> Result<(), Error> {
    let Some(namespace) = target.downcast_object_ref::<Namespace>() else {
        return Err(invalid(format!("can only assign to namespaces, not {}", target.kind())));
    };
    check_constant(value)?;
    namespace.entries().insert(name.into(), value.clone());
    Ok(())
}

/// Refuses a namespace or a loop as part of another value. They are mutable, so they could grow that value
/// past the limits after it was checked.
pub(super) fn check_constant(value: &Value) -> Result<(), Error> {
    if value.as_object().is_some_and(|it| it.is::<Namespace>() || it.type_name().ends_with("::Loop")) {
        return Err(invalid("a namespace or a loop cannot be put inside another value".to_owned()));
    }
    Ok(())
}
