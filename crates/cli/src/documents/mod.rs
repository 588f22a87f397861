//! Documents from JSON Lines, tables, text files and folders.

mod records;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use serde_json::{Map, Value};

use crate::input;

/// Where a record's text is looked for without `--column`.
const TEXT_COLUMNS: [&str; 2] = ["state", "text"];

/// Some documents failed, each on its own line of the output.
#[derive(Debug, thiserror::Error)]
#[error("{failed} of {total} documents failed; their lines have an `error`")]
pub struct SomeFailed {
    pub failed: usize,
    pub total: usize,
}

pub struct Document {
    /// Its own id, its file's name, or its number from 1.
    pub id: Value,
    /// The file and line, for messages.
    pub place: String,
    /// The text, or why there is none.
    pub text: Result<String, String>,
    /// Its record's columns or keys.
    fields: Map<String, Value>,
}

impl Document {
    pub fn field(&self, name: &str) -> Option<&Value> {
        field(&self.fields, name)
    }
}

/// One line or row: where it begins, and its value or its fault.
type Record = (String, Result<Value, String>);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A JSON object or string on each line, or one JSON list of them
    Jsonl,
    /// A table with a header, separated by commas, semicolons, tabs or bars
    Csv,
    /// The whole file is one document
    Text,
}

/// How documents are found in their files.
#[derive(clap::Args)]
pub struct DocumentFlags {
    /// The column or key that holds the text [default: state or text]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// The column or key that names each document [default: id, else its number]
    #[arg(long, value_name = "NAME")]
    id_column: Option<String>,
    /// How to read the files [default: by their extensions]
    #[arg(long, value_enum)]
    format: Option<Format>,
}

impl DocumentFlags {
    /// The documents of `inputs` in order, but for the file `output`. A folder's files are texts.
    pub fn read(&self, inputs: &[PathBuf], output: Option<&Path>) -> Result<Vec<Document>> {
        let output = output.and_then(|path| path.canonicalize().ok());
        let is_output = |path: &Path| output.is_some() && path.canonicalize().ok() == output;
        let mut documents = Vec::new();
        for input in inputs {
            if is_output(input) {
                bail!("{} is both an input and the output; choose another --output", input.display());
            }
            if !input.is_dir() {
                self.read_file(input, self.format, &mut documents)?;
                continue;
            }
            let format = self.format.or(self.column.is_none().then_some(Format::Text));
            for path in files_under(input)?.iter().filter(|path| !is_output(path)) {
                self.read_file(path, format, &mut documents)?;
            }
        }
        if documents.is_empty() {
            let names: Vec<_> = inputs.iter().map(|path| name(path)).collect();
            bail!("there are no documents in {}; check the input", names.join(", "));
        }
        Ok(documents)
    }

    fn read_file(&self, path: &Path, format: Option<Format>, documents: &mut Vec<Document>) -> Result<()> {
        let (name, extension) = (name(path), path.extension().unwrap_or_default().to_ascii_lowercase());
        let format = match extension.to_str() {
            _ if format.is_some() => format,
            Some("jsonl" | "ndjson" | "json") => Some(Format::Jsonl),
            Some("csv" | "tsv") => Some(Format::Csv),
            Some("xlsx" | "xls" | "ods") => bail!("{name} is a workbook; save its sheet as CSV (UTF-8)"),
            _ if path == "-" || self.column.is_some() => None,
            _ => Some(Format::Text),
        };
        let text = input::file_text(path);
        let format = format.unwrap_or(match &text {
            Ok(text) if is_json(text) => Format::Jsonl,
            _ if self.column.is_some() => Format::Csv,
            _ => Format::Text,
        });
        let records = match format {
            Format::Jsonl => records::read(&text?, &name),
            Format::Csv => table::read(&text?, &name, &self.text_columns(), self.id_column.as_deref())?,
            // A name that is mistyped is no document at all.
            Format::Text if path != "-" && path.symlink_metadata().is_err() => return text.map(drop),
            Format::Text => {
                let text = text.map_err(|error| format!("{error:#}")).and_then(|text| filled(text, &name));
                documents.push(Document { id: name.clone().into(), place: name, text, fields: Map::new() });
                return Ok(());
            }
        };
        for (place, value) in records {
            documents.push(self.document(documents.len() + 1, place, value));
        }
        Ok(())
    }

    fn text_columns(&self) -> Vec<&str> {
        self.column.as_deref().map_or(TEXT_COLUMNS.into(), |column| vec![column])
    }

    fn document(&self, number: usize, place: String, value: Result<Value, String>) -> Document {
        let (text, fields) = match value {
            Ok(Value::Object(fields)) => (self.text_of(&fields), fields),
            Ok(Value::String(text)) => (Ok(text), Map::new()),
            Ok(_) => (Err("is neither a JSON object nor a string".into()), Map::new()),
            Err(fault) => (Err(fault), Map::new()),
        };
        let is_blank = |id: &Value| id.is_null() || id.as_str().is_some_and(|id| id.trim().is_empty());
        let id =
            field(&fields, self.id_column.as_deref().unwrap_or("id")).filter(|id| !is_blank(id)).cloned();
        let text = match (&id, &self.id_column) {
            (None, Some(column)) => text.and(Err(format!("has no `{column}`; check --id-column"))),
            _ => text,
        };
        let text = text.map_err(|fault| format!("{place} {fault}")).and_then(|text| filled(text, &place));
        Document { id: id.unwrap_or(number.into()), place, text, fields }
    }

    fn text_of(&self, fields: &Map<String, Value>) -> Result<String, String> {
        let columns = self.text_columns();
        let mut found = columns.iter().filter_map(|column| field(fields, column));
        match found.next() {
            Some(_) if found.next().is_some() => {
                Err(format!("has both `{}`; name the text with --column", columns.join("` and `")))
            }
            Some(Value::String(text)) => Ok(text.clone()),
            Some(Value::Null) => Ok(String::new()),
            Some(other) => Ok(other.to_string()),
            None => {
                let keys: Vec<_> = fields.keys().collect();
                Err(format!(
                    "has no `{}`, only {keys:?}; name the text with --column",
                    columns.join("` or `")
                ))
            }
        }
    }
}

/// Whether `text` begins as JSON does, unlike a log's `[INFO] ...`.
fn is_json(text: &str) -> bool {
    let Some(rest) = text.trim_start().strip_prefix(['{', '[']) else { return false };
    rest.trim_start().starts_with(['"', '{', '}', ']'])
}

fn filled(text: String, place: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err(format!("{place} has no text")) } else { Ok(text) }
}

/// Whether two names of a column differ only in case and surrounding space.
fn is_same(a: &str, b: &str) -> bool {
    a.trim().to_lowercase() == b.trim().to_lowercase()
}

fn field<'a>(fields: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    fields.get(name).or_else(|| fields.iter().find(|(key, _)| is_same(key, name)).map(|(_, value)| value))
}

fn name(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

/// In order of name, without hidden files, and without following links to folders.
fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    let mut entries = entries.with_context(|| format!("cannot read {}", folder.display()))?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(|entry| entry.file_name());
    let mut files = Vec::new();
    for entry in entries {
        match entry.path() {
            path if entry.file_type()?.is_dir() => files.extend(files_under(&path)?),
            path => files.extend((path.is_file() || !path.exists()).then_some(path)),
        }
    }
    Ok(files)
}
