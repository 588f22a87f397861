//! JSON Lines, or the same records as one list.

use serde_json::Value;

use super::Record;

pub fn read(text: &str, name: &str) -> Vec<Record> {
    match serde_json::from_str(text) {
        Ok(Value::Array(items)) => {
            (1..).zip(items).map(|(number, item)| (format!("item {number} of {name}"), Ok(item))).collect()
        }
        Ok(only) => vec![(name.to_owned(), Ok(only))],
        // Its lines are no records, so a fault in a list is a fault of the whole.
        Err(error)
            if text.lines().find(|line| !line.trim().is_empty()).is_some_and(|line| line.trim() == "[") =>
        {
            vec![(name.to_owned(), Err(format!("is not valid JSON: {error}")))]
        }
        Err(_) => {
            // Files that were joined keep their byte order marks.
            let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{FEFF}').trim()));
            let record = |(number, line): (u64, &str)| {
                let fault =
                    |error: serde_json::Error| format!("is not valid JSON, at column {}", error.column());
                (format!("line {number} of {name}"), serde_json::from_str(line).map_err(fault))
            };
            lines.filter(|(_, line)| !line.is_empty()).map(record).collect()
        }
    }
}
