//! Reads CSV files, TSV files and sheets as people save them: with any separator, titles above the header and blank
//! rows.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde_json::Map;

use super::Record;
use super::columns::{Columns, UniqueNames};
use super::rows::{Grid, Quotes, Row, rows};
use super::widths::Widths;
use crate::output;

pub const SEPARATORS: [u8; 4] = *b",;\t|";
/// The separator for a table of one column, whose cells may hold any other separator without quotes.
const NO_SEPARATOR: u8 = 0;
/// How many rows may stand above the header.
const TITLE_ROWS: usize = 50;
/// The most blank cells that are added to short rows. One stray cell far to the right would widen every row.
const MAX_ADDED_CELLS: usize = 16 << 20;

/// The row that names the columns.
pub struct Header<'a> {
    grid: Grid<'a>,
    /// The number of non-blank rows above the header.
    index: usize,
    row: Row<'a>,
}

/// Reads the rows of CSV or TSV text. `name` is the file's name in messages.
pub fn read(text: &str, name: &str, columns: &Columns) -> Result<Vec<Record>> {
    if text.trim().is_empty() {
        bail!("{name} is empty");
    }
    let separators = [NO_SEPARATOR].into_iter().chain(SEPARATORS);
    let grids = separators.map(|separator| Grid::Delimited { text, separator });
    let Some(header) = Header::find(grids, columns) else {
        bail!("{}, or add --format text to read it whole", columns.missing_text(name, &top_row(text)));
    };
    header.records(name, columns)
}

/// Refuses a cell of several lines in a TSV of one column, where no tab tells stray quotes from enclosing ones.
pub fn check_single_column_tsv(records: &[Record]) -> Result<()> {
    for record in records {
        if let Some(fields) = record.fields().filter(|fields| fields.len() == 1)
            && fields.values().any(|cell| cell.as_str().is_some_and(|text| text.contains('\n')))
        {
            bail!(
                "{} opens a quote that takes in the lines after it; remove it, or add --format csv if they are one \
                 cell",
                record.place
            );
        }
    }
    Ok(())
}

impl<'a> Header<'a> {
    /// Finds the row that names the text's column, in whichever of `grids` makes the best table.
    pub fn find(grids: impl IntoIterator<Item = Grid<'a>>, columns: &Columns) -> Option<Self> {
        let mut found = Vec::new();
        for grid in grids {
            for (index, row) in grid.rows().take(TITLE_ROWS).enumerate() {
                if row.cells.iter().any(|cell| columns.is_text(cell)) {
                    found.push(Self { grid, index, row });
                }
            }
        }
        // A title may be the single word `Text`. The header is then a later, fuller row above rows of its own
        // width.
        let first = found.iter().map(|header| header.index).min()?;
        let is_alone = found.iter().all(|header| header.index > first || header.row.filled() == 1);
        let heads_a_table = |header: &Self| {
            let next = header.grid.rows().nth(header.index + 1);
            next.is_some_and(|next| next.cells.len() >= header.row.filled())
        };
        found.retain(|header| header.index == first || (is_alone && heads_a_table(header)));
        found.into_iter().min_by_key(|header| (Reverse(header.row.filled()), header.index))
    }

    /// Reads the rows below the header, and says which column holds their text. `name` is the table's name in messages.
    pub fn records(&self, name: &str, columns: &Columns) -> Result<Vec<Record>> {
        self.check(name, columns)?;
        let mut body = self.body(name)?;
        // Exports that were joined repeat their header. In a table of one column, such a row may be a document.
        body.retain(|row| row.cells != self.row.cells || self.row.filled() == 1);

        let header = self.column_names(&body);
        let added_cells: usize = body.iter().map(|row| header.len().saturating_sub(row.cells.len())).sum();
        if added_cells > MAX_ADDED_CELLS {
            bail!(
                "{name} is {} columns wide, and its rows lack over {MAX_ADDED_CELLS} cells; delete the stray cells at \
                 its right",
                header.len()
            );
        }
        if let Some(row) = body.iter().find(|row| row.misquoted_cells().next().is_some()) {
            output::note(format_args!(
                "keeping the quotes that do not enclose a cell of {name} as text, the first on line {}",
                row.line
            ));
        }
        let records = self.to_records(&header, body, name, columns);

        columns.check_state_is_text(&records, name)?;
        if let Some(column) = header.iter().find(|column| columns.is_text(column)) {
            let place = self.grid.place(&self.row);
            output::note(format_args!("reading the column `{column}` of {name}, below {place}"));
        }
        Ok(records)
    }

    /// A name of its own for each column of the table whose rows are `body`.
    fn column_names(&self, body: &[Row]) -> Vec<String> {
        let cells = body.iter().chain([&self.row]).flat_map(|row| row.cells.iter().enumerate());
        let filled: BTreeSet<usize> =
            cells.filter(|(_, cell)| !cell.trim().is_empty()).map(|(column, _)| column).collect();
        // A spreadsheet saves the empty columns at a table's right too.
        let mut width = filled.range(..self.row.cells.len()).next_back().map_or(0, |last| last + 1);
        // A sheet's header has no cells for the unnamed columns at its right.
        while matches!(self.grid, Grid::Sheet(_)) && filled.contains(&width) {
            width += 1;
        }
        let mut names = UniqueNames::default();
        (0..width)
            .map(|column| names.add(self.row.cells.get(column).map_or("", |cell| cell.trim())))
            .collect()
    }

    /// Refuses a header that leaves it unclear which cells to read.
    fn check(&self, name: &str, columns: &Columns) -> Result<()> {
        let row = &self.row;
        if let Some(column) = columns.id.filter(|column| row.count(column) == 0) {
            bail!("{name} has no column `{column}`; choose --id-column from {:?}", row.cells);
        }
        if columns.text.is_none()
            && let Some(above) = self.rival_header(columns)
        {
            bail!(
                "{} of {name} may be its header or a row of data below {:?}; name the text with --column",
                self.grid.place(row),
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
    fn rival_header(&self, columns: &Columns) -> Option<Row<'a>> {
        if self.row.follows_blank || self.row.count(columns.id_name()) > 0 {
            return None;
        }
        let mut all_rows = self.grid.rows();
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
    fn body(&self, name: &str) -> Result<Vec<Row<'a>>> {
        let Grid::Delimited { text, separator } = self.grid else {
            return Ok(self.grid.rows().skip(self.index + 1).collect());
        };
        let below = |quotes| rows(text, separator, quotes).skip_while(|row| row.line <= self.row.line);
        let body: Vec<Row> = below(Quotes::Enclose).collect();
        let is_tsv = separator == b'\t';
        // Spreadsheets quote the cells of a TSV as they do those of a CSV, but most other programs never quote.
        if is_tsv && body.iter().any(|row| row.encloses_tab_rows() || row.misquoted_cells().next().is_some())
        {
            let lines: Vec<Row> = below(Quotes::Literal).collect();
            if lines.iter().all(|line| line.cells.len() == self.row.cells.len()) {
                return Ok(lines);
            }
        }
        if let Some(row) = body.iter().find(|row| row.has_open_quote() || (is_tsv && row.encloses_tab_rows()))
        {
            bail!(
                "line {} of {name} opens a quote that takes in the cells after it; close it, \
                 and double any quote inside a cell",
                row.line
            );
        }
        Ok(body)
    }

    /// The records of the rows of `body`, whose cells get the `keys` in order.
    fn to_records(&self, keys: &[String], body: Vec<Row>, name: &str, columns: &Columns) -> Vec<Record> {
        let text_column = keys.iter().position(|key| columns.is_text(key)).unwrap_or_default();
        let widths = Widths::of(&self.row, &body, text_column);
        let mut records = Vec::new();
        for mut row in body {
            let place = format!("{} of {name}", self.grid.place(&row));
            let mut fault = None;
            // In a sheet, a cell beyond the header is a note in the margin, and no sign that the others have shifted.
            if let Grid::Delimited { separator, .. } = self.grid {
                fault = widths.fault(&row, char::from(separator));
                join_surplus_cells(&mut row.cells, keys.len(), char::from(separator));
            }
            let cells = row.cells.into_iter().chain(std::iter::repeat(String::new()));
            let fields: Map<_, _> = keys.iter().cloned().zip(cells.map(Into::into)).collect();
            records.push(Record { fault, ..Record::new(place, fields.into()) });
        }
        records
    }
}

/// Appends the filled cells beyond a table's `width` to its last column, so that a table of answers keeps them.
fn join_surplus_cells(cells: &mut [String], width: usize, separator: char) {
    if let Some(last) = cells.iter().rposition(|cell| !cell.trim().is_empty())
        && last >= width
    {
        cells[width - 1] = cells[width - 1..=last].join(&separator.to_string());
    }
}

/// The cells of the row that is most likely the header, for a message.
fn top_row(text: &str) -> Vec<String> {
    let first_wide_row =
        |&separator: &u8| rows(text, separator, Quotes::Enclose).find(|row| row.filled() > 1);
    let top = SEPARATORS.iter().rev().filter_map(first_wide_row).min_by_key(|row| row.line);
    top.or_else(|| rows(text, NO_SEPARATOR, Quotes::Enclose).next()).map(|row| row.cells).unwrap_or_default()
}
