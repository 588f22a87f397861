//! Reads the fields of a JSON request into serde structs, so that every error names its field.

use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeOwned, Deserializer, Visitor};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use super::ApiError;

/// The fields of a JSON request that have not been read yet. A field that is null counts as absent.
///
/// Several structs can take their fields from one request, which leaves the unknown fields. Unlike
/// `#[serde(flatten)]`, this buffers no copy of the request, and an error keeps its path.
#[derive(Clone, Debug)]
pub struct JsonRequest(Map<String, Value>);

impl JsonRequest {
    /// Refuses a body that is not a JSON object.
    pub fn new(body: Value) -> Result<Self, ApiError> {
        let Value::Object(mut fields) = body else {
            return Err(ApiError::new(400, "invalid_json", "the request must be a JSON object"));
        };
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    /// Removes the fields that the struct `T` declares, and deserializes them. An error's `param` is the
    /// top-level field, and its message has the whole path.
    ///
    /// Declare a required field as an `Option` too, and report its absence with [`ApiError::missing`].
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(DeclaredFields(&mut self.0)).map_err(invalid_field)
    }

    /// Removes a field as it is. Deserializing would copy it, which matters for millions of token ids.
    pub fn take_value(&mut self, name: &str) -> Option<Value> {
        self.0.shift_remove(name)
    }

    /// Adds those fields of `other` that this request lacks.
    pub fn add_missing(&mut self, other: Self) {
        for (name, value) in other.0 {
            self.0.entry(name).or_insert(value);
        }
    }

    /// The fields that nothing has taken.
    pub fn unread(&self) -> &Map<String, Value> {
        &self.0
    }

    /// Refuses the request if it has a field that nothing has taken.
    pub fn refuse_unread(self) -> Result<(), ApiError> {
        match self.0.keys().next() {
            Some(name) => Err(ApiError::unsupported(name, "; leave it out")),
            None => Ok(()),
        }
    }

    /// Refuses a request that holds more than 250,000 JSON values outside the `exempt` fields.
    ///
    /// Messages, tools and schemas are copied several times on their way through the chat template and the
    /// grammar compiler, at about 100 bytes a value.
    pub fn limit_values(&self, exempt: &[&str]) -> Result<(), ApiError> {
        const MAX_VALUES: usize = 250_000;

        let mut total = 0;
        for (name, value) in &self.0 {
            if exempt.contains(&name.as_str()) {
                continue;
            }
            total += count_values(value);
            if total > MAX_VALUES {
                let cause = format!("it takes the request past {MAX_VALUES} JSON values; shorten it");
                return Err(ApiError::invalid(name, cause));
            }
        }
        Ok(())
    }
}

fn invalid_field(error: serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    match error.path().iter().next() {
        Some(Segment::Map { key }) => ApiError::invalid(&error.path().to_string(), error.inner()).param(key),
        _ => ApiError::new(400, "invalid_value", error.inner()),
    }
}

fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}

/// A deserializer that moves the fields which a struct declares out of a JSON object.
struct DeclaredFields<'a>(&'a mut Map<String, Value>);

impl<'de> Deserializer<'de> for DeclaredFields<'_> {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _struct_name: &'static str,
        field_names: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        visitor.visit_map(MapDeserializer::new(remove_fields(self.0, field_names).into_iter()))
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> serde_json::Result<V::Value> {
        Err(de::Error::custom("a request can be read only into a struct without flattened fields"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

fn remove_fields(object: &mut Map<String, Value>, names: &[&'static str]) -> Vec<(&'static str, Value)> {
    let mut removed = Vec::new();
    for &name in names {
        if let Some(value) = object.shift_remove(name) {
            removed.push((name, whole_as_integer(value)));
        }
    }
    removed
}

/// Turns a whole number into an integer, because some clients have only floats and write 40 as `40.0`.
fn whole_as_integer(value: Value) -> Value {
    match value.as_f64() {
        Some(number) if number == f64::from(number as i32) => (number as i32).into(),
        _ => value,
    }
}
