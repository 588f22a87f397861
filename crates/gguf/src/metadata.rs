//! GGUF metadata: typed values by key, and their conversion to Rust types.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Error, Result};

/// Declares the value types once, for single values and for arrays of them.
macro_rules! value_types {
    ($($id:literal $name:ident $type:ty,)*) => {
        /// One metadata value.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs, reason = "each variant is named for its type")]
        pub enum Value { $($name($type),)* }

        /// A metadata array, whose items share one type.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs, reason = "each variant is named for its type")]
        pub enum Array { $($name(Vec<$type>),)* }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self { Self::$name(value) }
            }
            impl From<Vec<$type>> for Value {
                fn from(items: Vec<$type>) -> Self { Self::Array(Array::$name(items)) }
            }
        )*

        impl Value {
            pub(crate) fn type_id(&self) -> u32 {
                match self { $(Self::$name(_) => $id,)* }
            }
        }

        impl Array {
            pub(crate) fn item_type_id(&self) -> u32 {
                match self { $(Self::$name(_) => $id,)* }
            }

            /// Iterates over copies of the items.
            pub fn iter(&self) -> Box<dyn ExactSizeIterator<Item = Value> + '_> {
                match self { $(Self::$name(items) => Box::new(items.iter().cloned().map(Value::$name)),)* }
            }
        }

        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self { $(Self::$name(value) => value.fmt(f),)* }
            }
        }
    };
}

value_types! {
    0 U8 u8, 1 I8 i8, 2 U16 u16, 3 I16 i16, 4 U32 u32, 5 I32 i32, 6 F32 f32,
    7 Bool bool, 8 String String, 9 Array Array, 10 U64 u64, 11 I64 i64, 12 F64 f64,
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

/// The longest array whose items are displayed.
const MAX_DISPLAYED_ITEMS: usize = 8;

/// Shows the items of a short array, and only the length of a long array.
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = self.iter();
        if items.len() > MAX_DISPLAYED_ITEMS {
            return write!(f, "[{} items]", items.len());
        }
        let items: Vec<String> = items.map(|item| item.to_string()).collect();
        write!(f, "[{}]", items.join(", "))
    }
}

impl Value {
    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }
}

/// A Rust type that a metadata value can be read as. Writers disagree on integer widths, so any
/// integer that fits is accepted.
pub trait FromValue<'a>: Sized {
    /// The type in words, for error messages.
    const EXPECTED: &'static str;
    /// Converts `value`, or returns `None` if it has another type or does not fit.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($type:ty, $expected:literal, |$value:ident| $body:expr) => {
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;
            fn from_value($value: &'a Value) -> Option<Self> {
                $body
            }
        }
    };
}

from_value!(u32, "an integer from 0 to 2^32 - 1", |value| value.integer()?.try_into().ok());
from_value!(i32, "a 32-bit integer", |value| value.integer()?.try_into().ok());
from_value!(u64, "a non-negative integer", |value| value.integer()?.try_into().ok());
from_value!(f32, "a number", |value| match *value {
    Value::F32(x) => Some(x),
    Value::F64(x) => Some(x as f32),
    _ => value.integer().map(|n| n as f32),
});
from_value!(bool, "true or false", |value| match *value {
    Value::Bool(flag) => Some(flag),
    _ => value.integer().filter(|n| matches!(n, 0 | 1)).map(|n| n == 1),
});
from_value!(&'a str, "a string", |value| match value {
    Value::String(text) => Some(text),
    _ => None,
});
from_value!(&'a [String], "an array of strings", |value| match value {
    Value::Array(Array::String(items)) => Some(items),
    _ => None,
});
from_value!(&'a Value, "any value", |value| Some(value));
from_value!(Vec<u32>, "an array of non-negative integers", |value| items(value));
from_value!(Vec<i32>, "an array of integers", |value| items(value));
from_value!(Vec<f32>, "an array of numbers", |value| items(value));
from_value!(Vec<bool>, "an array of true and false", |value| items(value));

fn items<T: for<'a> FromValue<'a>>(value: &Value) -> Option<Vec<T>> {
    let Value::Array(array) = value else { return None };
    array.iter().map(|item| T::from_value(&item)).collect()
}

/// The keys and values of a GGUF header.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    /// Creates metadata with no keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `key`, and returns its previous value.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    /// Removes `key`, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key)
    }

    /// The value of `key`, if present. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        match T::from_value(value) {
            Some(converted) => Ok(Some(converted)),
            None => Err(Error::KeyType {
                key: key.into(),
                expected: T::EXPECTED,
                found: format!("{:.60}", value.to_string()).escape_debug().to_string(),
            }),
        }
    }

    /// The value of `key`, which must be present.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::MissingKey(key.into()))
    }

    /// Every key and value, in the order of the keys.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}

impl Extend<(String, Value)> for Metadata {
    fn extend<I: IntoIterator<Item = (String, Value)>>(&mut self, entries: I) {
        self.0.extend(entries);
    }
}

impl IntoIterator for Metadata {
    type Item = (String, Value);
    type IntoIter = std::collections::btree_map::IntoIter<String, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
