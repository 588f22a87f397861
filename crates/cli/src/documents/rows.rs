//! Splits a table into rows and cells, and detects quotes that were not meant as CSV quoting.

use super::columns::is_same;

/// What a `"` at the start of a cell means.
#[derive(Clone, Copy, PartialEq)]
pub enum Quotes {
    /// The quote opens a cell that may hold separators and line ends, as in CSV.
    Enclose,
    /// The quote is part of the text, as in the TSV that databases and scripts write.
    Literal,
}

/// Where a table's rows come from.
#[derive(Clone, Copy)]
pub enum Grid<'a> {
    /// CSV or TSV text, with the byte that separates its cells.
    Delimited { text: &'a str, separator: u8 },
    /// The rows of a workbook's sheet.
    Sheet(&'a [Row<'a>]),
}

impl<'a> Grid<'a> {
    /// The rows that are not blank.
    pub fn rows(self) -> Box<dyn Iterator<Item = Row<'a>> + 'a> {
        match self {
            Self::Delimited { text, separator } => Box::new(rows(text, separator, Quotes::Enclose)),
            Self::Sheet(rows) => Box::new(rows.iter().cloned()),
        }
    }

    /// What messages call the place of `row`, such as `line 3`.
    pub fn place(self, row: &Row) -> String {
        match self {
            Self::Delimited { .. } => format!("line {}", row.line),
            Self::Sheet(_) => format!("row {}", row.line),
        }
    }
}

/// A row that is not blank.
#[derive(Clone)]
pub struct Row<'a> {
    /// The line on which the row begins, or its number in a sheet, counted from 1.
    pub line: usize,
    pub cells: Vec<String>,
    /// Whether a blank row is directly above this row.
    pub follows_blank: bool,
    /// The indices of the cells that begin with a quote which does not enclose them, as in `"Great" lamp`. Such a cell
    /// holds its text as it was written, with every quote.
    stray_quotes: Vec<usize>,
    /// The row as it was written. It is empty for the row of a sheet.
    source: &'a str,
}

impl Row<'_> {
    /// A row of a sheet that has no cells yet.
    pub fn of_sheet(number: usize, follows_blank: bool) -> Self {
        Self { line: number, cells: Vec::new(), follows_blank, stray_quotes: Vec::new(), source: "" }
    }

    /// The number of cells that are not blank.
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    /// The number of cells that name `column`.
    pub fn count(&self, column: &str) -> usize {
        self.cells.iter().filter(|cell| is_same(cell, column)).count()
    }

    /// Whether every cell is written like a name in code, such as `created_at`, and unlike a title.
    pub fn has_only_identifiers(&self) -> bool {
        let is_identifier = |cell: &String| {
            !cell.starts_with(|c: char| c.is_ascii_digit())
                && cell.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_')
        };
        self.cells.iter().all(is_identifier)
    }

    /// The cells that begin with a quote which does not enclose them.
    pub fn misquoted_cells(&self) -> impl Iterator<Item = &str> {
        self.stray_quotes.iter().map(|&index| self.cells[index].as_str())
    }

    /// Whether a stray quote is never closed, or has swallowed the lines after it.
    pub fn has_open_quote(&self) -> bool {
        // Inside quotes, a doubled quote closes nothing.
        let is_closed = |cell: &str| cell[1..].replace("\"\"", "").contains('"');
        self.misquoted_cells().any(|cell| cell.contains('\n') || !is_closed(cell))
    }

    /// Finds the cells whose first quote does not enclose them, and puts back the quotes that the CSV reader dropped.
    fn restore_stray_quotes(&mut self) {
        let mut rest = self.source;
        for (index, cell) in self.cells.iter_mut().enumerate() {
            let mut length = cell.len();
            if rest.starts_with('"') {
                length = written_length(rest, cell);
                let written = &rest[..length];
                if !is_enclosed(written) {
                    *cell = written.to_owned();
                    self.stray_quotes.push(index);
                }
            }
            // A separator of one byte follows each cell but the last.
            rest = rest.get(length + 1..).unwrap_or_default();
        }
    }

    /// Whether a quoted cell holds what look like rows of a TSV: two stray quotes can enclose such lines.
    pub fn encloses_tab_rows(&self) -> bool {
        let is_row = |line: &str| line.trim().is_empty() || line.trim_start().contains('\t');
        self.cells.iter().any(|cell| cell.contains('\n') && cell.contains('\t'))
            && self.source.lines().all(is_row)
    }
}

/// Whether a cell is `written` between two quotes, with every quote inside it doubled. Spaces may follow it.
fn is_enclosed(written: &str) -> bool {
    let inside = written.trim_end_matches(' ').strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inside.is_some_and(|inside| !inside.replace("\"\"", "").contains('"'))
}

/// The number of bytes at the start of `source` that the CSV reader made `cell` from, by dropping some quotes.
fn written_length(source: &str, cell: &str) -> usize {
    let mut other_bytes = cell.bytes().filter(|&byte| byte != b'"').count();
    let mut length = 0;
    for byte in source.bytes() {
        if byte != b'"' {
            if other_bytes == 0 {
                break;
            }
            other_bytes -= 1;
        }
        length += 1;
    }
    length
}

/// The rows of `text` that are not blank.
pub fn rows(text: &str, separator: u8, quotes: Quotes) -> impl Iterator<Item = Row<'_>> {
    let mut options = csv::ReaderBuilder::new();
    options.delimiter(separator).quoting(quotes == Quotes::Enclose).has_headers(false).flexible(true);
    let mut reader = options.from_reader(text.as_bytes());
    let mut record = csv::StringRecord::new();
    let mut line = 1;
    std::iter::from_fn(move || {
        let mut follows_blank = false;
        loop {
            let start = reader.position().byte() as usize;
            if !reader.read_record(&mut record).expect("any valid text is a flexible table") {
                return None;
            }
            let consumed = &text[start..reader.position().byte() as usize];
            let source = consumed.trim_start_matches('\n');
            let empty_lines = consumed.len() - source.len();
            let mut row = Row {
                line: line + empty_lines,
                cells: record.iter().map(str::to_owned).collect(),
                follows_blank: follows_blank || empty_lines > 0,
                stray_quotes: Vec::new(),
                source,
            };
            if quotes == Quotes::Enclose {
                row.restore_stray_quotes();
            }
            line += consumed.matches('\n').count();
            if row.filled() > 0 {
                return Some(row);
            }
            follows_blank = true;
        }
    })
}
