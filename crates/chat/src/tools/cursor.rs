//! Reading text of which the end may not have come yet.

/// Why reading stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stuck {
    /// The answer depends on text still to come.
    NeedsMore,
    /// No further text could make it right.
    Malformed,
}

pub(super) type Read<T> = Result<T, Stuck>;

/// Never guesses at what is to come, so what it reads does not depend on how a stream was cut.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether `rest` is all there will be.
    pub is_whole: bool,
}

impl<'a> Cursor<'a> {
    /// What it means to run out of text.
    fn ran_out(&self) -> Stuck {
        if self.is_whole { Stuck::Malformed } else { Stuck::NeedsMore }
    }

    pub fn char(&mut self) -> Read<char> {
        let character = self.rest.chars().next().ok_or(self.ran_out())?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    /// Passes `text` if it comes at once.
    pub fn eat_here(&mut self, text: &str) -> Read<bool> {
        match self.rest.strip_prefix(text) {
            Some(rest) => self.rest = rest,
            None if !self.is_whole && text.starts_with(self.rest) => return Err(Stuck::NeedsMore),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Passes white space, and `text` if it comes next.
    pub fn eat(&mut self, text: &str) -> Read<bool> {
        self.rest = self.rest.trim_start();
        self.eat_here(text)
    }

    pub fn expect(&mut self, text: &str) -> Read<()> {
        self.eat(text)?.then_some(()).ok_or(Stuck::Malformed)
    }

    /// Passes white space, and returns it.
    pub fn skip_space(&mut self) -> &'a str {
        let (space, rest) = self.rest.split_at(self.rest.len() - self.rest.trim_start().len());
        self.rest = rest;
        space
    }

    /// Whether `text` comes next, after any white space.
    pub fn peek(mut self, text: &str) -> Read<bool> {
        self.eat(text)
    }

    /// Whether one of `texts` comes next, after any white space.
    pub fn peek_any(self, texts: &[&str]) -> Read<bool> {
        for text in texts {
            if self.peek(text)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Passes a call's closing tag. It may be missing if the reply ends or the next call's `opener` follows.
    pub fn close(&mut self, tag: &str, opener: &str) -> Read<()> {
        if self.eat(tag)? || self.rest.is_empty() || self.peek(opener)? {
            Ok(())
        } else {
            Err(Stuck::Malformed)
        }
    }

    /// Passes the name of a function or an argument, which stops before `end`.
    ///
    /// A name has no delimiter in it. That keeps a name whose `end` is missing from swallowing what follows.
    pub fn name_before(&mut self, end: &str) -> Read<&'a str> {
        let start = self.rest;
        loop {
            let mut ahead = *self;
            if ahead.eat_here(end)? {
                let name = start[..start.len() - self.rest.len()].trim_end();
                self.rest = &start[name.len()..];
                let name = name.trim_start();
                return if name.is_empty() { Err(Stuck::Malformed) } else { Ok(name) };
            }
            if matches!(self.char()?, '"' | '<' | '>' | '{') {
                return Err(Stuck::Malformed);
            }
        }
    }

    /// Like [`name_before`](Self::name_before), but passes `end` too.
    pub fn name_until(&mut self, end: &str) -> Read<&'a str> {
        let name = self.name_before(end)?;
        self.expect(end)?;
        Ok(name)
    }

    /// The text before `end`, which is passed too.
    pub fn until(&mut self, end: &str) -> Read<&'a str> {
        self.until_followed(end, |_| Ok(true))
    }

    /// The text before the first `end` after which `follows` holds. For forms that escape nothing.
    pub fn until_followed(&mut self, end: &str, follows: impl Fn(Self) -> Read<bool>) -> Read<&'a str> {
        for (at, _) in self.rest.match_indices(end) {
            let after = Self { rest: &self.rest[at + end.len()..], ..*self };
            if follows(after)? {
                return Ok(&std::mem::replace(self, after).rest[..at]);
            }
        }
        Err(self.ran_out())
    }

    /// A name, number or keyword, after any white space.
    pub fn word(&mut self) -> Read<&'a str> {
        let text = self.rest.trim_start();
        let ends = |character: char| character.is_whitespace() || "\"'()[]{}<>,:=".contains(character);
        let length = text.find(ends).or(self.is_whole.then_some(text.len())).ok_or(Stuck::NeedsMore)?;
        self.rest = &text[length..];
        (length > 0).then(|| &text[..length]).ok_or(Stuck::Malformed)
    }

    /// Items with commas between them, up to and including `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Read<T>) -> Read<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end)? {
            items.push(item(self)?);
            if !self.eat(",")? {
                self.expect(end)?;
                break;
            }
        }
        Ok(items)
    }
}
