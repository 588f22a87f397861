//! Tables as spreadsheets save them: any separator, titles above the header, blank rows.

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Record, is_same};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// For a table of one column, whose cells need no quotes around any separator.
const NO_SEPARATOR: u8 = 0;
/// How many rows may stand above the header.
const TITLE_ROWS: usize = 50;

struct Row {
    line: usize,
    cells: Vec<String>,
    /// Whether a stray quote has swallowed the lines after it.
    is_open: bool,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    fn count(&self, column: &str) -> usize {
        self.cells.iter().filter(|cell| is_same(cell, column)).count()
    }
}

/// The rows below the header, which is the row that names one of `columns`.
pub fn read(text: &str, name: &str, columns: &[&str], id_column: Option<&str>) -> Result<Vec<Record>> {
    // Exports that were joined each begin with a byte order mark.
    let text = &text.replace("\n\u{FEFF}", "\n");
    let Some((separator, index, header)) = find_header(text, columns) else {
        let tops = SEPARATORS
            .iter()
            .rev()
            .filter_map(|&separator| rows(text, separator).find(|row| row.filled() > 1));
        let top = tops.min_by_key(|row| row.line).or(rows(text, NO_SEPARATOR).next()).map(|row| row.cells);
        let (wanted, top) = (columns.join("` or `"), top.unwrap_or_default());
        bail!("{name} has no column `{wanted}`; name the text with --column, from a header such as {top:?}");
    };
    if let Some(column) = id_column.filter(|column| header.count(column) == 0) {
        bail!("{name} has no column `{column}`; choose --id-column from {:?}", header.cells);
    }
    if let Some(column) = header.cells.iter().find(|cell| !cell.trim().is_empty() && header.count(cell) > 1) {
        bail!("{name} has two columns named `{column}`; rename one");
    }

    let mut records = Vec::new();
    // Exports that were joined repeat their header. With one column, such a row may as well be a text.
    let is_record = |row: &Row| row.cells != header.cells || header.filled() == 1;
    for row in rows(text, separator).skip(index + 1).filter(is_record) {
        let place = format!("line {} of {name}", row.line);
        if row.is_open {
            bail!("{place} opens a quote that is not closed; close it, and double any quote inside a cell");
        }
        let (found, expected) = (row.cells.len(), header.cells.len());
        let value = if row.cells.iter().skip(expected).any(|cell| !cell.trim().is_empty()) {
            let separator = char::from(separator);
            Err(format!(
                "has {found} cells, but the header has {expected}; quote any cell that holds {separator:?}"
            ))
        } else {
            let cells = row.cells.into_iter().chain(std::iter::repeat(String::new()));
            Ok(header.cells.iter().map(|column| column.trim()).zip(cells).collect::<Value>())
        };
        records.push((place, value));
    }
    Ok(records)
}

/// The separator, the header's index among the rows, and the header.
fn find_header(text: &str, columns: &[&str]) -> Option<(u8, usize, Row)> {
    let mut found = Vec::new();
    for separator in [NO_SEPARATOR].into_iter().chain(SEPARATORS) {
        let top = rows(text, separator).take(TITLE_ROWS).enumerate();
        let naming = top.filter(|(_, row)| columns.iter().any(|column| row.count(column) > 0));
        found.extend(naming.map(|(index, row)| (separator, index, row)));
    }
    // A title may be the column's very name, and then a fuller row heads rows as wide as itself.
    let first = found.iter().map(|&(_, index, _)| index).min()?;
    let is_alone = found.iter().all(|(_, index, row)| *index > first || row.filled() == 1);
    let heads_a_table = |separator, index, header: &Row| {
        rows(text, separator).nth(index + 1).is_some_and(|next| next.cells.len() >= header.filled())
    };
    found.retain(|(separator, index, row)| {
        *index == first || (is_alone && heads_a_table(*separator, *index, row))
    });
    found.into_iter().min_by_key(|(_, index, row)| (std::cmp::Reverse(row.filled()), *index))
}

/// The rows that are not blank.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let mut options = csv::ReaderBuilder::new();
    let mut reader =
        options.delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut record, mut line) = (csv::StringRecord::new(), 1);
    let all = std::iter::from_fn(move || {
        let start = reader.position().byte() as usize;
        let has_more = reader.read_record(&mut record).expect("any valid text is a flexible table");
        let source = &text[start..reader.position().byte() as usize];
        let is_quoted = |cell: &str| source.contains(&format!("\"{}\"", cell.replace('"', "\"\"")));
        let row = Row {
            line: line + source.bytes().take_while(|&byte| byte == b'\n').count(),
            cells: record.iter().map(str::to_owned).collect(),
            is_open: record.iter().any(|cell| cell.contains('\n') && !is_quoted(cell)),
        };
        line += source.matches('\n').count();
        has_more.then_some(row)
    });
    all.filter(|row| row.filled() > 0)
}
