//! Reads records from JSON: JSON Lines, one list, or a table that pandas has stored column by column.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};
use weftline::decide::Named;

use super::Record;
use super::columns::{self, Columns};

/// An `f64` holds any number with this many decimal digits without rounding it.
const EXACT_DIGITS: usize = f64::DIGITS as usize;

/// A JSON object whose values are kept as their source text.
type RawObject<'a> = BTreeMap<String, &'a RawValue>;

/// Whether `text` begins like JSON. A log that begins with `[INFO]` does not.
pub fn is_json(text: &str) -> bool {
    let Some(rest) = text.trim_start().strip_prefix(['{', '[']) else { return false };
    rest.trim_start().starts_with(['"', '{', '}', ']'])
}

/// Whether `text` is JSON with several records or rows, and with the text's key.
pub fn is_table(text: &str, columns: &Columns) -> bool {
    let text = &with_nan_as_null(text);
    let records = read_pandas_table(text, "", columns).unwrap_or_else(|| read(text, ""));
    let mut keys = records.iter().filter_map(Record::fields).flat_map(Map::keys);
    (records.len() > 1 || has_column_of_ids(&records, columns)) && keys.any(|key| columns.is_text(key))
}

/// Replaces the `NaN` and `Infinity` that Python writes, which JSON lacks, with `null`. Strings stay as they are.
pub fn with_nan_as_null(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        let mut is_in_string = false;
        for piece in line.split_inclusive('"') {
            if is_in_string {
                json += piece;
            } else {
                json +=
                    &piece.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
            }
            let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
            is_in_string = !is_in_string || backslashes % 2 == 1;
        }
    }
    json
}

/// Reads the items of a JSON list, or else JSON values that follow one another. `name` is the file's name in
/// messages.
pub fn read(text: &str, name: &str) -> Vec<Record> {
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        let mut records = Vec::new();
        for (index, item) in items.into_iter().enumerate() {
            records.push(parse(format!("item {} of {name}", index + 1), item.get()));
        }
        return records;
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
            // The lines of an indented value are not records, so reading cannot restart at the next line.
            Err(error) if spans_lines || (records.is_empty() && is_indented(text)) => {
                let fault = format!("is not valid JSON, and the rest of it was not read: {error}");
                records.push(Record { fault: Some(fault), ..Record::new(name.to_owned(), Value::Null) });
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

/// Whether some object in `text` opens and closes on lines of their own.
fn is_indented(text: &str) -> bool {
    ["{", "}"].iter().all(|brace| text.lines().any(|line| line.trim() == *brace))
}

/// Parses each line separately, so that a broken line costs only its own record.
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
            let fault = format!("is not valid JSON, at column {}", error.column());
            return Record { fault: Some(fault), ..Record::new(place, source.into()) };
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
    Record { place, value, fault: None, long_numbers }
}

/// Reads the rows of a table that pandas' `to_json` has stored by columns: `{"text": {"0": "a", "1": "b"}}`.
///
/// Returns `None` unless every column has the same integer row keys. Any other object is one record, whose state
/// may be a list or an object.
pub fn read_pandas_table(text: &str, name: &str, columns: &Columns) -> Option<Vec<Record>> {
    let table: Map<String, Value> = serde_json::from_str(text).ok()?;
    let text_key = columns.text_names().iter().find_map(|name| columns::key(&table, name))?;
    let row_keys: Vec<&String> = table[text_key].as_object()?.keys().collect();
    let row_numbers: Vec<usize> = row_keys.iter().map(|key| key.parse().ok()).collect::<Option<_>>()?;
    // With no second column to confirm the keys, `{"state": {"2023": "a", "2024": "b"}}` is one record.
    let counts_from_zero = row_numbers.iter().copied().eq(0..row_numbers.len());
    if row_keys.is_empty() || (table.len() == 1 && !counts_from_zero) {
        return None;
    }

    let as_written: BTreeMap<String, RawObject> = serde_json::from_str(text).ok()?;
    let mut rows = vec![Vec::new(); row_keys.len()];
    for column in table.keys() {
        let cells = &as_written[column];
        if cells.len() != rows.len() {
            return None;
        }
        for (row, &row_key) in rows.iter_mut().zip(&row_keys) {
            row.push((column, *cells.get(row_key)?));
        }
    }
    let mut records = Vec::new();
    for (index, row) in rows.into_iter().enumerate() {
        let row: Named<&RawValue> = row.into_iter().collect();
        records.push(parse(format!("row {} of {name}", index + 1), &serde_json::to_string(&row).ok()?));
    }
    Some(records)
}

/// Whether `records` is one object whose values could be the columns of a table: all lists or objects of one length.
pub fn may_be_columns(records: &[Record]) -> bool {
    let [Record { value: Value::Object(fields), .. }] = records else { return false };
    let length = |value: &Value| match value {
        Value::Array(items) => items.len(),
        Value::Object(entries) => entries.len(),
        _ => 0,
    };
    let rows = fields.values().next().map_or(0, length);
    rows > 1 && fields.values().all(|value| length(value) == rows)
}

/// Whether `records` [may be columns](may_be_columns), and one of them holds ids. No single document has several ids.
pub fn has_column_of_ids(records: &[Record], columns: &Columns) -> bool {
    let has_id = |fields| columns::key(fields, columns.id_name()).is_some();
    may_be_columns(records) && records[0].fields().is_some_and(has_id)
}
