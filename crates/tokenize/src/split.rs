//! Cuts text at the matches of a pattern, with no backtracking.
//!
//! The regex library backtracks only for lookaround and the like, and then gives up in silence after
//! a million steps. So the one lookahead that tokenizers share is worked out here, and others are refused.

use tokenizers::utils::SysRegex;

use crate::{Error, Result};

/// White space, less its last character if a word follows. Both spellings mean the same.
const SPACE_RULES: [&str; 2] = [r"|\s+(?!\S)|\s+", r"|\s+(?!\S)|\s"];

pub(crate) struct Split {
    /// The pattern, with a plain `\s+` in place of the space rule.
    pattern: SysRegex,
    /// If there is a space rule, the alternatives that go before it, held to the start of the text.
    before_spaces: Option<SysRegex>,
}

impl Split {
    pub fn new(pattern: &str) -> Result<Self> {
        let refusal = |why: String| Error::Unsupported(format!("the pattern {pattern:?} ({why})"));
        let compile = |pattern: &str| SysRegex::new(pattern).map_err(|error| refusal(error.to_string()));
        let head = SPACE_RULES.iter().find_map(|rule| pattern.strip_suffix(rule));
        if let Some(part) = irregular_part(head.unwrap_or(pattern)) {
            return Err(refusal(format!("it looks around or back at `{part:.12}`")));
        }
        Ok(Self {
            pattern: compile(&head.map_or(pattern.to_owned(), |head| format!(r"{head}|\s+")))?,
            before_spaces: head.map(|head| compile(&format!("^(?:{head})"))).transpose()?,
        })
    }

    /// Calls `cut` with the start and then the end of every match in `text`.
    pub fn for_each_cut(&self, text: &str, mut cut: impl FnMut(usize)) {
        let mut resume = Some(0);
        while let Some(from) = resume.take() {
            for (start, end) in self.pattern.find_iter(&text[from..]) {
                resume = self.last_space(text, from + start, from + end);
                cut(from + start);
                cut(resume.unwrap_or(from + end));
                if resume.is_some() {
                    break;
                }
            }
        }
    }

    /// Where a match ends instead, if the space rule made it and leaves its last character to a word.
    fn last_space(&self, text: &str, start: usize, end: usize) -> Option<usize> {
        let earlier = self.before_spaces.as_ref()?;
        let found = &text[start..end];
        let (last, _) = found.char_indices().next_back()?;
        let is_run = last > 0 && end < text.len() && found.chars().all(char::is_whitespace);
        (is_run && earlier.find_iter(&text[start..]).next().is_none()).then_some(start + last)
    }
}

/// The rest of `pattern` from its first lookaround, boundary, backreference or possessive repeat.
fn irregular_part(pattern: &str) -> Option<&str> {
    let mut rest = pattern;
    let mut classes = 0;
    let mut after_repeat = false;
    while let Some(first) = rest.chars().next() {
        let mut after = rest[first.len_utf8()..].chars();
        let is_irregular = match first {
            '\\' => {
                let escaped = after.next()?;
                if "pPxuU".contains(escaped) && after.as_str().starts_with('{') {
                    after.find(|&character| character == '}');
                }
                let is_class_or_character = "pPxuUsSdDwWrntfv".contains(escaped);
                classes == 0
                    && !is_class_or_character
                    && (escaped.is_alphanumeric() || "<>".contains(escaped))
            }
            '[' | ']' => {
                classes = if first == '[' { classes + 1 } else { usize::saturating_sub(classes, 1) };
                false
            }
            _ if classes > 0 => false,
            '(' => ["(?", "(*"].iter().any(|open| rest.starts_with(open)) && !opens_plain_group(rest),
            '+' => after_repeat,
            '^' => true,
            _ => false,
        };
        if is_irregular {
            return Some(rest);
        }
        rest = after.as_str();
        after_repeat = classes == 0 && "?*+}".contains(first);
    }
    None
}

fn opens_plain_group(text: &str) -> bool {
    ["(?:", "(?i:", "(?i)", "(?s:", "(?s)"].iter().any(|open| text.starts_with(open))
}
