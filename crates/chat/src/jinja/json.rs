//! transformers' `tojson` filter, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::cost::{MAX_BYTES, too_large};
use super::{invalid, text};

/// The most bytes in an indent or a separator.
const MAX_SPACING: usize = 64;

struct Writer {
    out: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

/// As in transformers, the first positional argument is `ensure_ascii`, not Jinja's `indent`.
pub(super) fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option =
        |name| options.get::<Option<Value>>(name).map(|value| value.filter(|value| !value.is_none()));
    let indent = match option("indent")? {
        Some(indent) => Some(match (indent.as_str(), indent.as_usize()) {
            (Some(_), _) => spacing(&indent)?,
            (_, Some(width @ ..=MAX_SPACING)) => " ".repeat(width),
            _ => return Err(invalid(format!("tojson: indent must be text or at most {MAX_SPACING}"))),
        }),
        None => None,
    };
    let (item_separator, key_separator) = match option("separators")? {
        Some(pair) => (spacing(&pair.get_item_by_index(0)?)?, spacing(&pair.get_item_by_index(1)?)?),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut writer = Writer {
        out: String::new(),
        ensure_ascii: option("ensure_ascii")?.or(ensure_ascii).is_some_and(|flag| flag.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|flag| flag.is_true()),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.out)
}

fn spacing(value: &Value) -> Result<String, Error> {
    let text = value.as_str().filter(|text| text.len() <= MAX_SPACING).map(str::to_owned);
    text.ok_or_else(|| {
        invalid(format!("tojson: an indent or separator is text of at most {MAX_SPACING} bytes"))
    })
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if self.out.len() > MAX_BYTES {
            return Err(too_large());
        }
        match value.kind() {
            ValueKind::None => self.out += "null",
            ValueKind::Bool => self.out += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.out += &text::string(value),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.list(['[', ']'], value.try_iter()?, depth, |writer, item| {
                    writer.value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.list(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.string(&text::string(&key));
                    writer.out += &writer.key_separator;
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            kind => return Err(invalid(format!("tojson: a value of kind {kind} has no JSON form"))),
        }
        Ok(())
    }

    fn list(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.out.push(open);
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.out += &self.item_separator;
            }
            self.new_line(depth + 1);
            write(self, item)?;
            is_empty = false;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.out += &format!("\\u{unit:04x}");
                }
            } else {
                self.out.push(character);
            }
        }
    }
}
