//! Finds the column or key of a record that holds its text, and the one that holds its id.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::Record;

/// The columns in which a record's text is looked for without `--column`.
const TEXT_COLUMNS: [&str; 2] = ["state", "text"];
/// A `state` of at most this many characters on average may be a region or a status, such as `CA` or `open`.
const SHORT_STATE: usize = 20;
/// A column must hold this many times the text of a short `state` to cast doubt on `state`.
const LONGER_FACTOR: usize = 3;

/// The columns or keys that a command reads.
pub struct Columns<'a> {
    /// The column that `--column` names.
    pub text: Option<&'a str>,
    /// The column that `--id-column` names.
    pub id: Option<&'a str>,
    /// The columns that may hold a training example's labels.
    pub labels: &'a [&'a str],
}

impl Columns<'_> {
    /// The names under which the text is looked for.
    pub fn text_names(&self) -> &[&str] {
        if self.text.is_some() { self.text.as_slice() } else { &TEXT_COLUMNS }
    }

    pub fn id_name(&self) -> &str {
        self.id.unwrap_or("id")
    }

    pub fn is_text(&self, column: &str) -> bool {
        self.text_names().iter().any(|name| is_same(name, column))
    }

    /// Whether `column` holds the text, the id or a label.
    pub fn is_read(&self, column: &str) -> bool {
        self.is_text(column)
            || is_same(column, self.id_name())
            || self.labels.iter().any(|label| is_same(label, column))
    }

    /// The text of a record, or the reason why the record has none.
    pub fn text_of(&self, fields: &Map<String, Value>) -> Result<String, String> {
        let names = self.text_names();
        let found: Vec<&Value> = names.iter().filter_map(|name| field(fields, name)).collect();
        match found[..] {
            [Value::String(text)] => Ok(text.clone()),
            [Value::Null] => Ok(String::new()),
            [other] => Ok(other.to_string()),
            [] => {
                let keys: Vec<&String> = fields.keys().collect();
                Err(format!("has no `{}`, only {keys:?}; name the text with --column", names.join("` or `")))
            }
            _ => Err(format!("has both `{}`; name the text with --column", names.join("` and `"))),
        }
    }

    /// Refuses a table whose `state` column holds short values while another column holds several times more
    /// text. `--column` turns this check off.
    pub fn check_state_is_text(&self, records: &[Record], name: &str) -> Result<()> {
        if self.text.is_some() {
            return Ok(());
        }
        let mut states = 0;
        let mut state_length = 0;
        let mut letters_by_column = BTreeMap::<&str, usize>::new();
        for record in records {
            let Ok(Value::Object(fields)) = &record.value else { continue };
            // A record that also has a `text` gets an error of its own.
            let Some(state) = field(fields, "state").filter(|_| field(fields, "text").is_none()) else {
                continue;
            };
            states += 1;
            state_length += state.as_str().unwrap_or_default().chars().count();
            for (column, value) in fields {
                let letters = value.as_str().unwrap_or_default().chars().filter(|c| c.is_alphabetic());
                *letters_by_column.entry(column).or_default() += letters.count();
            }
        }
        letters_by_column.retain(|column, _| !self.is_read(column));
        if let Some((column, letters)) = letters_by_column.into_iter().max_by_key(|&(_, letters)| letters)
            && letters > LONGER_FACTOR * state_length
            && state_length <= SHORT_STATE * states
        {
            bail!(
                "`state` in {name} may be a place or a status, since `{column}` holds more text; \
                 choose with `--column {column}` or `--column state`"
            );
        }
        Ok(())
    }
}

/// Whether two names of a column differ only in case and surrounding space.
pub fn is_same(a: &str, b: &str) -> bool {
    a.trim().to_lowercase() == b.trim().to_lowercase()
}

/// The key that is exactly `name`, or else the first that [`is_same`].
pub fn key<'a>(fields: &'a Map<String, Value>, name: &str) -> Option<&'a String> {
    fields.keys().find(|key| *key == name).or_else(|| fields.keys().find(|key| is_same(key, name)))
}

/// The value under [`key`].
pub fn field<'a>(fields: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    fields.get(key(fields, name)?)
}
