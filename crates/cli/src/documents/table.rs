//! Reads CSV and TSV tables as spreadsheets save them: with any separator, titles above the header and blank
//! rows.

use std::cmp::Reverse;

use anyhow::{Result, bail};
use serde_json::Value;

use super::Record;
use super::columns::Columns;
use super::rows::{Quotes, Row, rows};
use crate::output;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The separator for a table of one column, whose cells may hold any other separator without quotes.
const NO_SEPARATOR: u8 = 0;
/// How many rows may stand above the header.
const TITLE_ROWS: usize = 50;
/// The most words in a cell that [`is_table`] takes for the name of a column.
const NAME_WORDS: usize = 3;

/// The row that names the columns.
struct Header<'a> {
    separator: u8,
    /// The number of non-blank rows above the header.
    index: usize,
    row: Row<'a>,
}

/// Whether a text of unknown format is a table: its first row names the text's column among other short names,
/// and a later row is just as wide. Transcripts, logs and forms have rows of equal width too, but no such header.
pub fn is_table(text: &str, columns: &Columns) -> bool {
    SEPARATORS.into_iter().any(|separator| {
        let top: Vec<Row> = rows(text, separator, Quotes::Enclose).take(TITLE_ROWS).collect();
        let [header, body @ ..] = &top[..] else { return false };
        // Prose has a space after each comma, so its cells do not start with a letter.
        let is_name = |cell: &String| {
            cell.is_empty()
                || (cell.starts_with(|c: char| c.is_alphabetic() || c == '_')
                    && cell.split_whitespace().count() <= NAME_WORDS)
        };
        // A form may begin with `State<TAB>Ohio`, so a capitalised name counts only beside the id's column.
        let has_id = header.count(columns.id_name()) > 0;
        let names_text = |cell: &String| {
            columns.text_names().contains(&cell.as_str()) || (has_id && columns.is_text(cell))
        };
        header.filled() >= 2
            && header.cells.iter().all(is_name)
            && header.cells.iter().any(names_text)
            && body.iter().any(|row| row.cells.len() == header.cells.len())
    })
}

/// Reads the rows below the header, which is the row that names the text's column. `name` is the file's name in
/// messages.
pub fn read(text: &str, name: &str, columns: &Columns) -> Result<Vec<Record>> {
    let Some(header) = find_header(text, columns) else {
        let wanted = columns.text_names().join("` or `");
        bail!(
            "{name} has no column `{wanted}`; name the text with --column, from a header such as {:?}, \
             or add --format text to read it whole",
            top_row(text)
        );
    };
    header.check(text, name, columns)?;
    let body = header.body(text, name)?;
    if columns.text.is_none()
        && let Some(column) = header.row.cells.iter().find(|cell| columns.is_text(cell))
    {
        let line = header.row.line;
        output::note(format_args!("reading the column `{}` of {name}, below line {line}", column.trim()));
    }

    // Exports that were joined repeat their header. In a table of one column, such a row may be a document.
    let is_record = |row: &Row| row.cells != header.row.cells || header.row.filled() == 1;
    Ok(body.into_iter().filter(is_record).map(|row| header.record(row, name)).collect())
}

impl Header<'_> {
    /// Refuses a header that leaves it unclear which cells to read.
    fn check(&self, text: &str, name: &str, columns: &Columns) -> Result<()> {
        let row = &self.row;
        if let Some(column) = columns.id.filter(|column| row.count(column) == 0) {
            bail!("{name} has no column `{column}`; choose --id-column from {:?}", row.cells);
        }
        if columns.text.is_none()
            && let Some(above) = self.rival_header(text, columns)
        {
            bail!(
                "line {} of {name} may be its header or a row of data below {:?}; name the text with --column",
                row.line,
                above.cells
            );
        }
        if let Some(column) = row.cells.iter().find(|cell| columns.is_read(cell) && row.count(cell) > 1) {
            bail!("{name} has two columns named `{column}`; rename one");
        }
        Ok(())
    }

    /// The row above this one that seems to be the real header, if this one seems to be data.
    ///
    /// Under `id,type,body`, the row `1,text,Hello` is data, though one of its cells is `text`. A title can be just
    /// as wide as the header, so width alone decides nothing.
    fn rival_header<'a>(&self, text: &'a str, columns: &Columns) -> Option<Row<'a>> {
        if self.row.follows_blank || self.row.count(columns.id_name()) > 0 {
            return None;
        }
        let mut all_rows = rows(text, self.separator, Quotes::Enclose);
        let mut top: Vec<Row> = all_rows.by_ref().take(self.index + 1).collect();
        let is_as_wide = |row: &Row| row.filled() >= self.row.filled() && !row.cells[0].starts_with("sep=");
        let rival = top[..self.index].iter().position(is_as_wide)?;

        // A column of categories repeats its values. Exports that were joined repeat whole rows, which is no sign.
        let column = self.row.cells.iter().position(|cell| columns.is_text(cell))?;
        let repeats_category = |below: Row| {
            let Some(cell) = below.cells.get(column).filter(|cell| !cell.trim().is_empty()) else {
                return false;
            };
            top[rival + 1..].iter().any(|row| row.cells.get(column) == Some(cell))
                && top.iter().all(|row| row.cells != below.cells)
        };
        let is_data = top[rival].count(columns.id_name()) > 0
            || (top[rival].has_only_identifiers()
                && !self.row.has_only_identifiers()
                && self.row.filled() > 1)
            || (self.row.filled() > 1 && all_rows.any(repeats_category));
        is_data.then(|| top.swap_remove(rival))
    }

    /// The rows below the header.
    fn body<'a>(&self, text: &'a str, name: &str) -> Result<Vec<Row<'a>>> {
        let below = |quotes| rows(text, self.separator, quotes).skip_while(|row| row.line <= self.row.line);
        let body: Vec<Row> = below(Quotes::Enclose).collect();
        let is_tsv = self.separator == b'\t';
        // Spreadsheets quote the cells of a TSV as they do those of a CSV, but most other programs never quote.
        if is_tsv && body.iter().any(|row| row.encloses_tab_rows() || !row.misquoted_cells().is_empty()) {
            let lines: Vec<Row> = below(Quotes::Literal).collect();
            if lines.iter().all(|line| line.cells.len() == self.row.cells.len()) {
                return Ok(lines);
            }
        }
        if let Some(row) = body.iter().find(|row| row.has_open_quote() || (is_tsv && row.encloses_tab_rows()))
        {
            bail!(
                "line {} of {name} opens a quote that takes in the rows after it; close it, \
                 and double any quote inside a cell",
                row.line
            );
        }
        Ok(body)
    }

    fn record(&self, row: Row, name: &str) -> Record {
        let place = format!("line {} of {name}", row.line);
        let found = row.cells.len();
        let expected = self.row.cells.len();
        if row.cells.iter().skip(expected).any(|cell| !cell.trim().is_empty()) {
            let separator = char::from(self.separator);
            let fault = format!(
                "has {found} cells, but the header has {expected}; quote any cell that holds {separator:?}"
            );
            return Record::new(place, Err(fault));
        }
        let cells = row.cells.into_iter().chain(std::iter::repeat(String::new()));
        let fields: Value = self.row.cells.iter().map(|column| column.trim()).zip(cells).collect();
        Record::new(place, Ok(fields))
    }
}

fn find_header<'a>(text: &'a str, columns: &Columns) -> Option<Header<'a>> {
    let mut found = Vec::new();
    for separator in [NO_SEPARATOR].into_iter().chain(SEPARATORS) {
        for (index, row) in rows(text, separator, Quotes::Enclose).take(TITLE_ROWS).enumerate() {
            if row.cells.iter().any(|cell| columns.is_text(cell)) {
                found.push(Header { separator, index, row });
            }
        }
    }
    // A title may be the single word `Text`. The header is then a later, fuller row above rows of its own
    // width.
    let first = found.iter().map(|header| header.index).min()?;
    let is_alone = found.iter().all(|header| header.index > first || header.row.filled() == 1);
    let heads_a_table = |header: &Header| {
        let next = rows(text, header.separator, Quotes::Enclose).nth(header.index + 1);
        next.is_some_and(|next| next.cells.len() >= header.row.filled())
    };
    found.retain(|header| header.index == first || (is_alone && heads_a_table(header)));
    found.into_iter().min_by_key(|header| (Reverse(header.row.filled()), header.index))
}

/// The cells of the row that is most likely the header, for a message.
fn top_row(text: &str) -> Vec<String> {
    let first_wide_row =
        |&separator: &u8| rows(text, separator, Quotes::Enclose).find(|row| row.filled() > 1);
    let top = SEPARATORS.iter().rev().filter_map(first_wide_row).min_by_key(|row| row.line);
    top.or_else(|| rows(text, NO_SEPARATOR, Quotes::Enclose).next()).map(|row| row.cells).unwrap_or_default()
}
