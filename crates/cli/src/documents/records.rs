//! Records in JSON: one after another, as one list, or column by column as pandas writes a table.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::Record;
use super::columns::{self, Columns};

/// An `f64` keeps every number of this many digits.
const EXACT_DIGITS: usize = f64::DIGITS as usize;

/// An object whose values are still as they were written.
type RawObject<'a> = BTreeMap<String, &'a RawValue>;

/// Whether `text` begins as JSON does, unlike a log's `[INFO] ...`.
pub fn is_json(text: &str) -> bool {
    let Some(rest) = text.trim_start().strip_prefix(['{', '[']) else { return false };
    rest.trim_start().starts_with(['"', '{', '}', ']'])
}

/// The records of a file. `name` is for messages.
pub fn read(text: &str, name: &str, columns: &Columns) -> Vec<Record> {
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        let item =
            |(index, item): (usize, &RawValue)| parse(format!("item {} of {name}", index + 1), item.get());
        return items.into_iter().enumerate().map(item).collect();
    }
    if let Some(rows) = rows_of_columns(text, columns) {
        let row = |(index, row): (usize, &String)| parse(format!("row {} of {name}", index + 1), row);
        return rows.iter().enumerate().map(row).collect();
    }

    let first_line = text.trim_start().lines().next().unwrap_or_default().trim();
    let is_unfinished = serde_json::from_str::<&RawValue>(first_line).is_err_and(|error| error.is_eof());
    let mut spans_lines = is_unfinished && (first_line == "{" || first_line.starts_with('['));
    let mut records = Vec::new();
    let mut values = Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut last_line = 1;
    let mut last_end = 0;
    while let Some(value) = values.next() {
        let source = match value {
            Ok(value) => value.get(),
            // The lines of an indented value are no records, so there is no place to go on from.
            Err(error) if spans_lines => {
                let fault = format!("is not valid JSON, and the rest of it was not read: {error}");
                records.push(Record::new(name.to_owned(), Err(fault)));
                break;
            }
            Err(_) => return read_lines(text, name),
        };
        let inner_lines = source.matches('\n').count();
        last_line += text[last_end..values.byte_offset()].matches('\n').count();
        last_end = values.byte_offset();
        spans_lines |= inner_lines > 0;
        records.push(parse(format!("line {} of {name}", last_line - inner_lines), source));
    }
    records
}

/// Reads each line alone, so that a broken one costs only its own record.
fn read_lines(text: &str, name: &str) -> Vec<Record> {
    let mut records = Vec::new();
    for (index, line) in text.lines().enumerate() {
        if !line.trim().is_empty() {
            records.push(parse(format!("line {} of {name}", index + 1), line.trim()));
        }
    }
    records
}

fn parse(place: String, source: &str) -> Record {
    let value = match serde_json::from_str::<Value>(source) {
        Ok(value) => value,
        Err(error) => {
            return Record::new(place, Err(format!("is not valid JSON, at column {}", error.column())));
        }
    };
    let mut long_numbers = BTreeMap::new();
    if value.as_object().is_some_and(|fields| fields.values().any(Value::is_f64)) {
        for (key, as_written) in serde_json::from_str::<RawObject>(source).unwrap_or_default() {
            let digits = as_written.get().bytes().filter(u8::is_ascii_digit).count();
            if value[&key].is_f64() && digits > EXACT_DIGITS {
                long_numbers.insert(key, as_written.to_owned());
            }
        }
    }
    Record { place, value: Ok(value), long_numbers }
}

/// If `text` is a table stored column by column, the JSON object of each row.
///
/// Each column is a list, as in `{"text": ["a", "b"]}`, or an object, as in `{"text": {"0": "a", "1": "b"}}`.
fn rows_of_columns(text: &str, columns: &Columns) -> Option<Vec<String>> {
    let table: Map<String, Value> = serde_json::from_str(text).ok()?;
    let text_key = columns.text_names().iter().find_map(|name| columns::key(&table, name))?;
    let row_names: Vec<String> = match &table[text_key] {
        Value::Object(cells) => cells.keys().cloned().collect(),
        Value::Array(cells) => (0..cells.len()).map(|index| index.to_string()).collect(),
        _ => return None,
    };
    // A lone list or object may as well be one structured state.
    let is_column_alone = match &table[text_key] {
        Value::Array(cells) => text_key != "state" && cells.iter().all(Value::is_string),
        _ => row_names.iter().all(|name| name.parse::<u64>().is_ok()),
    };
    if table.len() == 1 && !is_column_alone {
        return None;
    }

    let mut rows = vec![RawObject::new(); row_names.len()];
    for (column, cells) in serde_json::from_str::<RawObject>(text).ok()? {
        let cells: RawObject = match serde_json::from_str::<Vec<&RawValue>>(cells.get()) {
            Ok(list) => list.into_iter().enumerate().map(|(index, cell)| (index.to_string(), cell)).collect(),
            Err(_) => serde_json::from_str(cells.get()).ok()?,
        };
        if cells.len() != rows.len() {
            return None;
        }
        for (row, row_name) in rows.iter_mut().zip(&row_names) {
            row.insert(column.clone(), *cells.get(row_name)?);
        }
    }
    rows.iter().map(|row| serde_json::to_string(row).ok()).collect()
}
