//! Deserializes a JSON value and refuses repeated keys.
//!
//! serde_json keeps only the last value of a repeated key, which would silently drop a question or an option.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::json::join;

/// A deserializer seed that knows where its value lies in the document. The path becomes a string only for an error.
#[derive(Clone, Copy)]
pub(crate) enum UniqueKeys<'a> {
    Root,
    Field(&'a UniqueKeys<'a>, &'a str),
}

impl UniqueKeys<'_> {
    fn path(self) -> String {
        match self {
            Self::Root => String::new(),
            Self::Field(parent, key) => join(&parent.path(), key),
        }
    }
}

impl<'de> DeserializeSeed<'de> for UniqueKeys<'_> {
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

impl<'de> Visitor<'de> for UniqueKeys<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(self)? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            let field = UniqueKeys::Field(&self, &key);
            if map.contains_key(&key) {
                return Err(de::Error::custom(format!("`{}` is repeated", field.path())));
            }
            let value = entries.next_value_seed(field)?;
            map.insert(key, value);
        }
        Ok(map.into())
    }
}
