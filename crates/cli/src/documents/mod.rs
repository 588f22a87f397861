//! Documents from JSON Lines, tables, text files and folders.

mod columns;
mod inputs;
mod records;
mod rows;
mod table;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use self::columns::Columns;
use self::inputs::InputFile;
pub use self::inputs::Inputs;
use crate::input;

/// Some documents failed, each on its own line of the output.
#[derive(Debug, thiserror::Error)]
#[error("{failed} of {total} documents failed; their lines have an `error`")]
pub struct SomeFailed {
    pub failed: usize,
    pub total: usize,
}

pub struct Document {
    /// Its own id, its file's name, or its number from 1. It is JSON text, so that no number is rounded.
    pub id: Box<RawValue>,
    /// The file and line, for messages.
    pub place: String,
    /// The text, or why there is none.
    pub text: Result<String, String>,
    /// Its record's columns or keys.
    fields: Map<String, Value>,
}

impl Document {
    pub fn field(&self, name: &str) -> Option<&Value> {
        columns::field(&self.fields, name)
    }

    /// A whole file as one document.
    fn of_file(name: String, text: Result<String>) -> Result<Self> {
        let text = text.map_err(|error| format!("{error:#}")).and_then(|text| filled(text, &name));
        Ok(Self { id: to_raw_value(&name)?, place: name, text, fields: Map::new() })
    }

    /// `number` is its id if the record has none.
    fn of_record(record: Record, number: usize, columns: &Columns) -> Result<Self> {
        let Record { place, value, mut long_numbers } = record;
        let (mut text, fields) = match value {
            Ok(Value::Object(fields)) => (columns.text_of(&fields), fields),
            Ok(Value::String(text)) => (Ok(text), Map::new()),
            Ok(_) => (Err("is neither a JSON object nor a string".into()), Map::new()),
            Err(fault) => (Err(fault), Map::new()),
        };
        let is_blank = |id: &Value| id.is_null() || id.as_str().is_some_and(|id| id.trim().is_empty());
        let id = match columns::key(&fields, columns.id_name()) {
            Some(key) if !is_blank(&fields[key]) => match long_numbers.remove(key) {
                Some(as_written) => as_written,
                None => to_raw_value(&fields[key])?,
            },
            _ => {
                if let Some(column) = columns.id {
                    text = text.and(Err(format!("has no `{column}`; check --id-column")));
                }
                to_raw_value(&number)?
            }
        };
        let text = text.map_err(|fault| format!("{place} {fault}")).and_then(|text| filled(text, &place));
        Ok(Self { id, place, text, fields })
    }
}

/// One JSON value, or one row of a table.
struct Record {
    /// Where it begins, for messages.
    place: String,
    /// Its value, or its fault.
    value: Result<Value, String>,
    /// The numbers that `value` holds rounded, as they were written, by their keys.
    long_numbers: BTreeMap<String, Box<RawValue>>,
}

impl Record {
    fn new(place: String, value: Result<Value, String>) -> Self {
        Self { place, value, long_numbers: BTreeMap::new() }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// JSON objects or strings one after another, or one JSON list of them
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
    /// How to read the files [default: by their extensions and contents]
    #[arg(long, value_enum)]
    format: Option<Format>,
}

impl DocumentFlags {
    /// The documents of `inputs`, in order. `labels` are the other columns that the command will read.
    pub fn read(&self, inputs: &Inputs, labels: &[&str]) -> Result<Vec<Document>> {
        let columns = Columns { text: self.column.as_deref(), id: self.id_column.as_deref(), labels };
        let mut documents = Vec::new();
        for file in &inputs.files {
            self.read_file(file, &columns, &mut documents)?;
        }
        if documents.is_empty() {
            bail!("there are no documents in {}; check the input", inputs.names);
        }
        Ok(documents)
    }

    fn read_file(&self, file: &InputFile, columns: &Columns, documents: &mut Vec<Document>) -> Result<()> {
        let path = &file.path;
        let name = input::name(path);
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        if file.is_in_folder && self.format.is_none() && self.column.is_none() {
            let text = match &*extension {
                "csv" | "tsv" | "jsonl" | "ndjson" => Err(anyhow::anyhow!(
                    "{name} holds many records; name it as an input, or add --format text to read it whole"
                )),
                _ => input::file_text(path),
            };
            documents.push(Document::of_file(name, text)?);
            return Ok(());
        }

        let known_format = match &*extension {
            _ if self.format.is_some() => self.format,
            "jsonl" | "ndjson" | "json" => Some(Format::Jsonl),
            "csv" | "tsv" => Some(Format::Csv),
            "xlsx" | "xls" | "ods" => bail!("{name} is a workbook; save its sheet as CSV"),
            _ => None,
        };
        let text = input::file_text(path);
        let format = known_format.unwrap_or_else(|| match &text {
            Ok(text) if (path == "-" || self.column.is_some()) && records::is_json(text) => Format::Jsonl,
            _ if self.column.is_some() => Format::Csv,
            Ok(text) if table::is_table(text, columns) => Format::Csv,
            _ => Format::Text,
        });
        let records = match format {
            Format::Jsonl => records::read(&without_inner_marks(&text?), &name, columns),
            Format::Csv => table::read(&without_inner_marks(&text?), &name, columns)?,
            // A name that is mistyped is no document at all.
            Format::Text if path != "-" && path.symlink_metadata().is_err() => return text.map(drop),
            Format::Text => {
                documents.push(Document::of_file(name, text)?);
                return Ok(());
            }
        };
        columns.check_state_is_text(&records, &name)?;
        for record in records {
            documents.push(Document::of_record(record, documents.len() + 1, columns)?);
        }
        Ok(())
    }
}

/// Exports that were joined into one file each still begin with a byte order mark.
fn without_inner_marks(text: &str) -> String {
    text.replace("\n\u{FEFF}", "\n")
}

fn filled(text: String, place: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err(format!("{place} has no text")) } else { Ok(text) }
}
