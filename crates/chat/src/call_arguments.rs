//! Converts the arguments of a tool call from JSON text to an object, without rounding an integer.

use serde_json::{Map, Value, json};

use crate::FunctionCall;

impl FunctionCall {
    /// The arguments as an object, as chat templates expect them.
    ///
    /// An integer beyond 64 bits becomes a string, because a [`Value`] cannot hold it. Text that is not a JSON
    /// object becomes `{"invalid_json": TEXT}`, because agents send broken calls back for the model to mend.
    pub fn arguments_object(&self) -> Value {
        let text = &self.arguments;
        match serde_json::from_str::<Option<Map<String, Value>>>(&quote_long_integers(text)) {
            Ok(arguments) => arguments.unwrap_or_default().into(),
            Err(_) if text.trim().is_empty() => json!({}),
            Err(_) => json!({"invalid_json": text}),
        }
    }
}

/// Makes a string of each integer beyond 64 bits.
fn quote_long_integers(json: &str) -> String {
    let mut quoted = String::with_capacity(json.len());
    let mut is_in_string = false;
    let mut is_escaped = false;
    let is_delimiter = |character: char| !character.is_ascii_alphanumeric() && !"+-.".contains(character);
    for piece in json.split_inclusive(is_delimiter) {
        let word = piece.trim_end_matches(is_delimiter);
        let delimiter = &piece[word.len()..];
        if !is_in_string && is_long_integer(word) {
            quoted.extend(["\"", word, "\"", delimiter]);
        } else {
            quoted.push_str(piece);
        }
        let is_delimiter_escaped = is_escaped && word.is_empty();
        is_escaped = delimiter == "\\" && !is_delimiter_escaped;
        if delimiter == "\"" && !is_delimiter_escaped {
            is_in_string = !is_in_string;
        }
    }
    quoted
}

fn is_long_integer(word: &str) -> bool {
    let digits = word.strip_prefix('-').unwrap_or(word);
    let is_integer = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_integer && word.parse::<i64>().is_err() && word.parse::<u64>().is_err()
}
