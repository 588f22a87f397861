//! Reading JSON so that every refusal names its field.

use std::fmt;

use serde::de::{self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::error::refuse;
use crate::{Error, Result};

/// Parses `text`, refusing repeated keys: a plain parser would drop a question or option in silence.
pub(crate) fn parse(text: &str) -> Result<Value> {
    let mut parser = serde_json::Deserializer::from_str(without_mark(text));
    let value = Unique::Root.deserialize(&mut parser).and_then(|value| parser.end().map(|()| value));
    value.map_err(|error| Error::Json(error.to_string()))
}

/// `read_to_string` keeps a file's byte order mark.
pub(crate) fn without_mark(text: &str) -> &str {
    text.trim_start_matches('\u{FEFF}')
}

/// What the model is given for a value: a string as it is, null as nothing, and the rest as JSON.
pub(crate) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub(crate) fn join(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

/// An object whose fields are taken one by one. A null is the same as an absent field.
pub(crate) struct Fields<'a> {
    path: &'a str,
    map: Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn new(value: Value, path: &'a str, known: &[&str]) -> Result<Self> {
        let Value::Object(mut map) = value else {
            return refuse(if path.is_empty() { "request" } else { path }, "must be a JSON object");
        };
        map.retain(|_, value| !value.is_null());
        match map.keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) if key == "assets" || key == "images" => {
                refuse(join(path, key), "holds images, which are not supported; send text only")
            }
            Some(key) => refuse(join(path, key), format!("is not a known field; use {}", known.join(", "))),
            None => Ok(Self { path, map }),
        }
    }

    /// `expected` completes "must be".
    pub fn optional<T: DeserializeOwned>(&mut self, key: &str, expected: &str) -> Result<Option<T>> {
        let Some(value) = self.map.swap_remove(key) else { return Ok(None) };
        T::deserialize(&value).map(Some).or_else(|_| {
            let found = value.to_string();
            let found = if found.len() <= 40 { format!(", not {found}") } else { String::new() };
            refuse(join(self.path, key), format!("must be {expected}{found}"))
        })
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &str, expected: &str) -> Result<T> {
        match self.optional(key, expected)? {
            Some(value) => Ok(value),
            None => refuse(join(self.path, key), format!("is missing; it must be {expected}")),
        }
    }
}

/// Gives a type that has `from_value` its `from_json` and its `Deserialize`.
macro_rules! from_json {
    ($type:ty) => {
        impl $type {
            /// Parses and checks JSON text.
            pub fn from_json(text: &str) -> $crate::Result<Self> {
                Self::from_value($crate::json::parse(text)?)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let value =
                    serde::de::DeserializeSeed::deserialize($crate::json::Unique::Root, deserializer)?;
                Self::from_value(value).map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use from_json;

/// Reads the value at a path, with no key repeated in any object. The path is spelled only for an error.
#[derive(Clone, Copy)]
pub(crate) enum Unique<'a> {
    Root,
    Field(&'a Unique<'a>, &'a str),
}

impl Unique<'_> {
    fn path(self) -> String {
        if let Self::Field(parent, key) = self { join(&parent.path(), key) } else { String::new() }
    }
}

impl<'de> DeserializeSeed<'de> for Unique<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Unique<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            let field = Unique::Field(&self, &key);
            if map.contains_key(&key) {
                return Err(de::Error::custom(format!("`{}` is repeated", field.path())));
            }
            let value = entries.next_value_seed(field)?;
            map.insert(key, value);
        }
        Ok(map.into())
    }
}
