//! A cursor for parsing streamed text, whose end may not have arrived yet.

/// Why a parser returned no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParseError {
    /// The result depends on text that has not arrived yet.
    NeedsMore,
    /// The text is invalid, whatever follows it.
    Malformed,
}

pub(super) type ParseResult<T> = Result<T, ParseError>;

/// A position in streamed text. It never guesses at text to come, so results do not depend on chunk boundaries.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether the stream has ended, so that nothing follows `rest`.
    pub is_whole: bool,
}

impl<'a> Cursor<'a> {
    /// The error for reaching the end of `rest`.
    fn ran_out(&self) -> ParseError {
        if self.is_whole { ParseError::Malformed } else { ParseError::NeedsMore }
    }

    pub fn char(&mut self) -> ParseResult<char> {
        let character = self.rest.chars().next().ok_or(self.ran_out())?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    /// Consumes `text` if it comes next, with no white space before it.
    pub fn eat_here(&mut self, text: &str) -> ParseResult<bool> {
        match self.rest.strip_prefix(text) {
            Some(rest) => self.rest = rest,
            None if !self.is_whole && text.starts_with(self.rest) => return Err(ParseError::NeedsMore),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Consumes white space, and then `text` if it comes next.
    pub fn eat(&mut self, text: &str) -> ParseResult<bool> {
        self.rest = self.rest.trim_start();
        self.eat_here(text)
    }

    pub fn expect(&mut self, text: &str) -> ParseResult<()> {
        self.eat(text)?.then_some(()).ok_or(ParseError::Malformed)
    }

    /// Consumes white space, and returns it.
    pub fn skip_space(&mut self) -> &'a str {
        let (space, rest) = self.rest.split_at(self.rest.len() - self.rest.trim_start().len());
        self.rest = rest;
        space
    }

    /// Whether `text` comes next, after any white space.
    pub fn peek(mut self, text: &str) -> ParseResult<bool> {
        self.eat(text)
    }

    /// Whether one of `texts` comes next, after any white space.
    pub fn peek_any(self, texts: &[&str]) -> ParseResult<bool> {
        for text in texts {
            if self.peek(text)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Consumes a call's closing tag. It may be missing if the reply ends or the next call's `opener` follows.
    pub fn close(&mut self, tag: &str, opener: &str) -> ParseResult<()> {
        if self.eat(tag)? || self.rest.is_empty() || self.peek(opener)? {
            Ok(())
        } else {
            Err(ParseError::Malformed)
        }
    }

    /// Consumes the name of a function or an argument, which stops before `end`.
    ///
    /// A name has no delimiter in it. That keeps a name whose `end` is missing from swallowing what follows.
    pub fn name_before(&mut self, end: &str) -> ParseResult<&'a str> {
        let start = self.rest;
        loop {
            let mut ahead = *self;
            if ahead.eat_here(end)? {
                let name = start[..start.len() - self.rest.len()].trim_end();
                self.rest = &start[name.len()..];
                let name = name.trim_start();
                return if name.is_empty() { Err(ParseError::Malformed) } else { Ok(name) };
            }
            if matches!(self.char()?, '"' | '<' | '>' | '{') {
                return Err(ParseError::Malformed);
            }
        }
    }

    /// Like [`name_before`](Self::name_before), but consumes `end` too.
    pub fn name_until(&mut self, end: &str) -> ParseResult<&'a str> {
        let name = self.name_before(end)?;
        self.expect(end)?;
        Ok(name)
    }

    /// Returns the text before the first `end` after which `follows` holds, and consumes both. Formats that
    /// escape nothing need that condition.
    pub fn until_followed(
        &mut self,
        end: &str,
        follows: impl Fn(Self) -> ParseResult<bool>,
    ) -> ParseResult<&'a str> {
        for (at, _) in self.rest.match_indices(end) {
            let after = Self { rest: &self.rest[at + end.len()..], ..*self };
            if follows(after)? {
                return Ok(&std::mem::replace(self, after).rest[..at]);
            }
        }
        Err(self.ran_out())
    }

    /// Consumes a name, number or keyword, after any white space.
    pub fn word(&mut self) -> ParseResult<&'a str> {
        let text = self.rest.trim_start();
        let ends = |character: char| character.is_whitespace() || "\"'()[]{}<>,:=".contains(character);
        let length = text.find(ends).or(self.is_whole.then_some(text.len())).ok_or(ParseError::NeedsMore)?;
        self.rest = &text[length..];
        (length > 0).then(|| &text[..length]).ok_or(ParseError::Malformed)
    }

    /// Consumes comma-separated items, up to and including `end`.
    pub fn list(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> ParseResult<()>) -> ParseResult<()> {
        while !self.eat(end)? {
            item(self)?;
            if !self.eat(",")? {
                return self.expect(end);
            }
        }
        Ok(())
    }
}
