//! Follows an answer's code fences and quotation marks. A call inside them is shown, and not made.

const QUOTATION_MARKS: [char; 7] = ['`', '"', '\'', '“', '‘', '„', '«'];
/// The fewest backticks or tildes that make a Markdown fence.
const MIN_FENCE_LENGTH: usize = 3;

/// Whether the text that comes next in an answer is quoted.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Quoting {
    previous: Option<char>,
    ends_with_opening_quote: bool,
    /// The fence that an earlier line opened.
    fence: Option<Run>,
    /// The last run on the current line.
    run: Option<Run>,
    /// Whether the current line has a letter. The marker of a list item has none, and a fence may follow it.
    line_has_letter: bool,
}

/// Backticks or tildes in a row.
#[derive(Clone, Copy, Debug)]
struct Run {
    mark: char,
    length: usize,
    starts_line: bool,
    ends_line: bool,
}

impl Quoting {
    /// Takes more of the answer.
    pub fn push(&mut self, text: &str) {
        for character in text.chars() {
            self.follow_fences(character);
            let starts_word =
                self.previous.is_none_or(|previous| previous.is_whitespace() || previous == '(');
            self.ends_with_opening_quote =
                QUOTATION_MARKS.contains(&character) && (starts_word || self.ends_with_opening_quote);
            self.previous = Some(character);
        }
    }

    /// Whether the answer so far ends inside a fence, or with an opening quotation mark.
    pub fn is_open(&self) -> bool {
        // The backticks that close a fence open no inline code.
        self.fence_after_line().is_some() || (self.fence.is_none() && self.ends_with_opening_quote)
    }

    fn follow_fences(&mut self, character: char) {
        match (character, &mut self.run) {
            ('\n', _) => {
                self.fence = self.fence_after_line();
                self.run = None;
                self.line_has_letter = false;
            }
            ('`' | '~', Some(run)) if self.previous == Some(character) => run.length += 1,
            ('`' | '~', _) => {
                let starts_line = !self.line_has_letter && self.run.is_none();
                self.run = Some(Run { mark: character, length: 1, starts_line, ends_line: true });
            }
            (_, Some(run)) => run.ends_line &= character.is_whitespace(),
            (_, None) => self.line_has_letter |= character.is_alphabetic(),
        }
    }

    /// The fence that is open if the current line ends here.
    fn fence_after_line(&self) -> Option<Run> {
        let Some(run) = self.run else { return self.fence };
        if let Some(fence) = self.fence {
            let closes = run.mark == fence.mark && run.length >= fence.length && run.ends_line;
            return (!closes).then_some(fence);
        }
        (run.starts_line && run.length >= MIN_FENCE_LENGTH).then_some(run)
    }
}
