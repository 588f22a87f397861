//! Parses the JSON files of a checkpoint in bounded memory.

use serde::Deserialize;

use crate::without_bom;

/// Parses `text`, the JSON of the checkpoint file named `file`. A byte order mark is skipped. The error is a
/// message that says what is wrong with the text.
pub fn parse_json<'a, T: Deserialize<'a>>(file: &str, text: &'a str) -> Result<T, String> {
    let max_values = match file {
        "tokenizer.json" => 4_000_000,
        "config.json" | "generation_config.json" => 100_000,
        _ => 1_000_000,
    };
    check_value_count(text, max_values)?;
    serde_json::from_str(without_bom(text)).map_err(|error| error.to_string())
}

/// Counts values without parsing them, because a value takes up to 200 times more room in memory than in text.
fn check_value_count(text: &str, max_values: usize) -> Result<(), String> {
    let max_containers = max_values / 4;
    let mut values = 0;
    let mut containers = 0;
    let mut in_string = false;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => _ = bytes.next(),
            b',' if !in_string => values += 1,
            b'[' | b'{' if !in_string => {
                values += 1;
                containers += 1;
            }
            _ => {}
        }
        if values > max_values || containers > max_containers {
            return Err(format!(
                "it is over the limit of {max_values} values, or {max_containers} lists and objects"
            ));
        }
    }
    Ok(())
}
