//! Filters that make text. The interpreter charges for a result only once it exists, so each bounds its own.

use std::fmt::{self, Write};

use minijinja::value::{Kwargs, StringInput};
use minijinja::{Error, Value};

use super::{invalid, json};

/// The longest text that a filter of this crate makes.
pub(super) const MAX_BYTES: usize = 64 << 20;

pub(super) fn too_long(filter: &str) -> Error {
    invalid(format!("{filter}: the text would be over the limit of {MAX_BYTES} bytes"))
}

/// Python's `str`. A list that holds another twice, which holds another twice, can be of any length.
pub(super) fn string(value: &Value) -> Result<String, Error> {
    struct Bounded(String);
    impl Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            (self.0.len() + text.len() <= MAX_BYTES).then(|| self.0 += text).ok_or(fmt::Error)
        }
    }
    if let Some(number) = json::as_float(value) {
        return Ok(json::float(number));
    }
    let mut text = Bounded(String::new());
    write!(text, "{value}").map(|()| text.0).map_err(|_| too_long("string"))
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
    if width.saturating_mul(text.as_str().split('\n').count()) > MAX_BYTES {
        return Err(too_long("indent"));
    }
    let end = if text.as_str().ends_with('\n') { "\n" } else { "" };
    Ok(minijinja::filters::indent(text, Some(width), first, blank, options)?.to_string() + end)
}
