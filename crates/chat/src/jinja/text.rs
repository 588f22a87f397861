//! Filters that make text as Python does.

use minijinja::value::{Kwargs, StringInput};
use minijinja::{Error, Value};

use super::cost::MAX_BYTES;
use super::invalid;

const MAX_INDENT: usize = 1024;

/// Python's `str`.
pub(super) fn string(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.is_number() && !value.is_integer() => float(number),
        _ => value.to_string(),
    }
}

/// Python's `repr`. Rust switches to an exponent at the same sizes, but writes it `1e-7`, not `1e-07`.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts =
        text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    match parts {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// minijinja's own `indent`, but keeping a final newline.
pub(super) fn indent(
    text: StringInput,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let width = width.or(options.get("width")?).unwrap_or(4);
    if width > MAX_INDENT || width.saturating_mul(text.as_str().split('\n').count()) > MAX_BYTES {
        return Err(invalid(format!(
            "indent: it adds at most {MAX_INDENT} spaces a line, and {MAX_BYTES} in all"
        )));
    }
    let end = if text.as_str().ends_with('\n') { "\n" } else { "" };
    Ok(minijinja::filters::indent(text, Some(width), first, blank, options)?.to_string() + end)
}
