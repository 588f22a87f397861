//! Reads the documents of `ask`, `embed` and `fit` from JSON Lines, tables, workbooks, text files and folders.

mod columns;
mod image;
mod inputs;
mod records;
mod rows;
mod sniff;
mod table;
mod widths;
mod workbook;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};
use weftline_tokenize::without_bom;

use self::columns::Columns;
pub use self::columns::UniqueNames;
use self::image::ImageFile;
use self::inputs::InputFile;
pub use self::inputs::Inputs;
use crate::{input, output};

const WORKBOOK_EXTENSIONS: [&str; 2] = ["xlsx", "xlsm"];

/// Some documents failed, each on its own line of the output.
#[derive(Debug, thiserror::Error)]
#[error("{failed} of {total} documents failed; their lines have an `error`")]
pub struct SomeFailed {
    pub failed: usize,
    pub total: usize,
}

/// The line of output for a document that failed.
#[derive(serde::Serialize)]
pub struct ErrorLine<'a> {
    pub id: &'a RawValue,
    pub error: String,
}

/// One text to answer or embed, with its id.
pub struct Document {
    /// The record's id, the file's name, or the document's number from 1. The id is kept as JSON text, so that
    /// no number is rounded.
    pub id: Box<RawValue>,
    /// The file and line, for messages.
    pub place: String,
    /// The text, or why there is none.
    pub text: Result<String, String>,
    /// The image, if the document is one. Its text is then empty.
    pub image: Option<ImageFile>,
    /// The columns or keys of the record that the document came from.
    fields: Map<String, Value>,
    /// The source text of each number that is rounded in `fields`, by its key.
    long_numbers: BTreeMap<String, Box<RawValue>>,
}

impl Document {
    pub fn field(&self, name: &str) -> Option<&Value> {
        columns::field(&self.fields, name)
    }

    /// The names of the document's columns, in order.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// The text in the column with exactly this name. A list or an object gives its JSON.
    pub fn cell(&self, column: &str) -> String {
        if let Some(as_written) = self.long_numbers.get(column) {
            return as_written.get().to_owned();
        }
        match self.fields.get(column) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        }
    }

    /// What tells the document's content from any other: its text, or the hash of its image.
    pub fn fingerprint(&self) -> &str {
        match &self.image {
            Some(image) => &image.hash,
            None => self.text.as_deref().unwrap_or_default(),
        }
    }

    /// A whole file as one document, whose only column is its `id`.
    fn of_file(name: String, text: Result<String>) -> Result<Self> {
        let text = text.map_err(|error| format!("{error:#}")).and_then(|text| non_empty(text, &name));
        let id = to_raw_value(&name)?;
        let fields = Map::from_iter([("id".into(), name.clone().into())]);
        Ok(Self { id, place: name, text, image: None, fields, long_numbers: BTreeMap::new() })
    }

    /// A record as a document. `number` is the document's id if the record has none.
    fn of_record(record: Record, number: usize, columns: &Columns) -> Result<Self> {
        let Record { place, value, fault, long_numbers } = record;
        let mut text = match &value {
            Value::Object(fields) => columns.text_of(fields),
            Value::String(text) => Ok(text.clone()),
            _ => Err("is neither a JSON object nor a string".into()),
        };
        let fields = match value {
            Value::Object(fields) => fields,
            Value::Null => Map::new(),
            other => Map::from_iter([("text".into(), other)]),
        };
        let mut id_key = columns::key(&fields, columns.id_name());
        if let Some(fault) = fault {
            text = Err(fault);
            // Any cell but the first may have shifted.
            id_key = id_key.filter(|&key| fields.keys().next() == Some(key));
        }
        let is_blank = |id: &Value| id.is_null() || id.as_str().is_some_and(|id| id.trim().is_empty());
        let id = match id_key {
            Some(key) if !is_blank(&fields[key]) => match long_numbers.get(key) {
                Some(as_written) => as_written.clone(),
                None => to_raw_value(&fields[key])?,
            },
            _ => {
                if let Some(column) = columns.id {
                    text = text.and(Err(format!("has no `{column}`; check --id-column")));
                }
                to_raw_value(&number)?
            }
        };
        let text = text.map_err(|fault| format!("{place} {fault}")).and_then(|text| non_empty(text, &place));
        Ok(Self { id, place, text, image: None, fields, long_numbers })
    }
}

/// One JSON value, or one row of a table.
struct Record {
    /// Where the record begins, such as `line 3 of a.csv`, for messages.
    place: String,
    /// The record's value. With a `fault`, it is what there is to copy to a table of answers.
    value: Value,
    /// Why the record could not be parsed.
    fault: Option<String>,
    /// The source text of each number that is rounded in `value`, by its key.
    long_numbers: BTreeMap<String, Box<RawValue>>,
}

impl Record {
    fn new(place: String, value: Value) -> Self {
        Self { place, value, fault: None, long_numbers: BTreeMap::new() }
    }

    /// The record's columns or keys, if it was parsed and has any.
    fn fields(&self) -> Option<&Map<String, Value>> {
        self.value.as_object().filter(|_| self.fault.is_none())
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

/// The flags that say how documents are read from their files.
#[derive(clap::Args)]
pub struct DocumentFlags {
    /// The column or key that holds the text [default: state or text]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// The column or key that names each document [default: id, else its number]
    #[arg(long, value_name = "NAME")]
    id_column: Option<String>,
    /// The sheet of a workbook to read [default: the one that has the text's column]
    #[arg(long, value_name = "NAME", conflicts_with = "format")]
    sheet: Option<String>,
    /// How to read the files [default: by their extensions and contents]
    #[arg(long, value_enum)]
    format: Option<Format>,
}

impl DocumentFlags {
    /// The documents of `inputs`, in order. `labels` are the other columns that the command will read.
    pub fn read(&self, inputs: &Inputs, labels: &[&str]) -> Result<Vec<Document>> {
        self.read_all(inputs, labels, false)
    }

    /// Like [`read`](Self::read), except that a file with the extension of an image is one document with that image.
    pub fn read_with_images(&self, inputs: &Inputs) -> Result<Vec<Document>> {
        self.read_all(inputs, &[], self.format.is_none())
    }

    fn read_all(&self, inputs: &Inputs, labels: &[&str], takes_images: bool) -> Result<Vec<Document>> {
        let columns = Columns { text: self.column.as_deref(), id: self.id_column.as_deref(), labels };
        let mut documents = Vec::new();
        for file in &inputs.files {
            if takes_images && image::is_image(file) {
                documents.push(Document::of_image(file)?);
            } else if let Err(error) = self.read_file(file, &columns, &mut documents) {
                if !self.may_be_anything(file) {
                    return Err(error);
                }
                documents.push(Document::of_file(input::name(&file.path), Err(error))?);
            }
        }
        if documents.is_empty() {
            bail!("there are no documents in {}; check the input", inputs.names);
        }
        Ok(documents)
    }

    /// Whether `file` was found in a folder, and no flag says what it holds. Its faults then cost only one document.
    fn may_be_anything(&self, file: &InputFile) -> bool {
        file.is_in_folder && self.format.is_none() && self.column.is_none()
    }

    fn read_file(&self, file: &InputFile, columns: &Columns, documents: &mut Vec<Document>) -> Result<()> {
        let path = &file.path;
        let name = input::name(path);
        let extension = file.extension();
        if self.format.is_none() && WORKBOOK_EXTENSIONS.contains(&extension.as_str()) {
            let records = workbook::read(&input::file_bytes(path)?, &name, self.sheet.as_deref(), columns)?;
            return add_records(records, columns, documents);
        }

        let text = input::file_text(path);
        let is_json_table = || text.as_ref().is_ok_and(|text| records::is_table(text, columns));
        let known_format = match &*extension {
            _ if self.format.is_some() => self.format,
            // Folders often hold one JSON file for each document.
            "json" if self.may_be_anything(file) && !is_json_table() => Some(Format::Text),
            "jsonl" | "ndjson" | "json" => Some(Format::Jsonl),
            "csv" | "tsv" => Some(Format::Csv),
            "xls" | "xlsb" | "ods" | "numbers" => bail!("{name} is a workbook; save it as .xlsx or CSV"),
            _ => None,
        };
        let format = known_format.unwrap_or_else(|| match &text {
            Ok(text) if (path == "-" || self.column.is_some()) && records::is_json(text) => Format::Jsonl,
            Ok(text) if records::is_json(text) && is_json_table() => Format::Jsonl,
            _ if self.column.is_some() => Format::Csv,
            Ok(text) if sniff::is_table(text, columns) => Format::Csv,
            _ => Format::Text,
        });
        let records = match format {
            Format::Jsonl => read_json(&without_inner_boms(&text?), &name, &extension, columns)?,
            Format::Csv => table::read(&without_inner_boms(&text?), &name, columns)?,
            // A file that does not exist fails the command, and not just one document.
            Format::Text if path != "-" && path.symlink_metadata().is_err() => return text.map(drop),
            Format::Text => {
                documents.push(Document::of_file(name, text)?);
                return Ok(());
            }
        };
        if extension == "tsv" && self.format.is_none() {
            table::check_single_column_tsv(&records)?;
        }
        add_records(records, columns, documents)
    }
}

fn add_records(records: Vec<Record>, columns: &Columns, documents: &mut Vec<Document>) -> Result<()> {
    for record in records {
        documents.push(Document::of_record(record, documents.len() + 1, columns)?);
    }
    Ok(())
}

/// Reads a file of JSON records, and says which key holds their text.
fn read_json(text: &str, name: &str, extension: &str, columns: &Columns) -> Result<Vec<Record>> {
    let text = &records::with_nan_as_null(text);
    // Only a `.json` file can be a pandas table, since a line of JSON Lines is one record.
    let table = if extension == "json" { records::read_pandas_table(text, name, columns) } else { None };
    let records = table.unwrap_or_else(|| records::read(text, name));
    columns.check_state_is_no_place(&records, name)?;
    let mut keys = records.iter().filter_map(Record::fields).flat_map(Map::keys);
    if records::has_column_of_ids(&records, columns) {
        bail!("{name} is a table stored by columns; save it as a list of records, or add --format text");
    } else if records::may_be_columns(&records) {
        output::note(format_args!(
            "reading {name} as one document; if it is a table stored by columns, save it as a list of records"
        ));
    } else if let Some(key) = keys.find(|key| columns.is_text(key)) {
        output::note(format_args!("reading the key `{key}` of {name}"));
    }
    Ok(records)
}

/// Drops byte order marks from the starts of lines. Exports that were joined into one file each begin with one.
fn without_inner_boms(text: &str) -> String {
    text.split_inclusive('\n').map(without_bom).collect()
}

fn non_empty(text: String, place: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err(format!("{place} has no text")) } else { Ok(text) }
}
