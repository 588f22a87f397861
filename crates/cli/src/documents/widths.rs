//! Tells from its number of cells whether a row of a CSV or TSV has cells under the wrong columns.

use super::rows::Row;

/// The numbers of cells that the rows of one table should have.
pub struct Widths {
    header: usize,
    /// The fewest cells of any row that is at least as wide as the header and ends with a blank cell.
    with_blank_end: Option<usize>,
    text_column: usize,
}

impl Widths {
    pub fn of(header: &Row, body: &[Row], text_column: usize) -> Self {
        let header = header.cells.len();
        let ends_blank = |row: &&Row| row.cells.last().is_some_and(|cell| cell.trim().is_empty());
        let widths = body.iter().filter(ends_blank).map(|row| row.cells.len());
        Self { header, with_blank_end: widths.filter(|&width| width >= header).min(), text_column }
    }

    /// The reason to believe that the cells of `row` have shifted, if there is one.
    pub fn fault(&self, row: &Row, separator: char) -> Option<String> {
        let found = row.cells.len();
        let is_filled_from = |column| row.cells.iter().skip(column).any(|cell| !cell.trim().is_empty());
        // A stray quote can split one cell in two, or join two into one.
        let is_split = found > self.header && row.misquoted_cells().next().is_some();
        let is_joined = found < self.header && row.misquoted_cells().any(|cell| cell.contains(separator));
        // Many programs end each row with a separator. But where other rows end with a blank cell of their own, one
        // more blank cell may be that cell, pushed out by a separator in the text.
        let has_pushed_out_blank =
            self.with_blank_end.is_some_and(|width| found > width) && is_filled_from(self.text_column + 1);

        let remedy = if is_split || is_joined {
            "put its text between quotes, and double any quote inside".to_owned()
        } else if is_filled_from(self.header) || has_pushed_out_blank {
            format!("quote any cell that holds {separator:?}, with no space before the quote")
        } else {
            return None;
        };
        Some(format!("has {found} cells, but the header has {}; {remedy}", self.header))
    }
}
