//! Reads the text of a GBNF grammar.

use std::collections::HashMap;

use llguidance::toktrie::TokTrie;

use super::terminals::{BEYOND_ASCII, CharSet, char_set};
use super::{Item, Repeat, Rule};
use crate::Error;

/// The most groups inside each other. The parser reads groups by recursion.
const MAX_NESTING: usize = 500;

/// Whether `source` is GBNF, which is so if a line begins with `name ::=`.
pub fn is_gbnf(source: &str) -> bool {
    without_byte_order_mark(source).lines().any(|line| starts_rule(line.trim_start()))
}

/// The rules of `source`, and the index of `root` among them. Token names are looked up in `vocabulary`.
pub(super) fn parse(source: &str, vocabulary: &TokTrie) -> Result<(Vec<Rule>, usize), Error> {
    let source = without_byte_order_mark(source);
    let mut parser = Parser { source, rest: source, vocabulary, rules: Vec::new(), named: HashMap::new() };
    let root = parser.grammar()?;
    Ok((parser.rules, root))
}

fn without_byte_order_mark(source: &str) -> &str {
    source.trim_start_matches('\u{feff}')
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-' || character == '_'
}

fn starts_rule(text: &str) -> bool {
    text.starts_with(is_in_name) && text.trim_start_matches(is_in_name).trim_start().starts_with("::=")
}

struct Parser<'a> {
    source: &'a str,
    /// The source that has not been read yet.
    rest: &'a str,
    vocabulary: &'a TokTrie,
    rules: Vec<Rule>,
    /// The index of each named rule, and the source from its first mention on.
    named: HashMap<&'a str, (usize, &'a str)>,
}

impl<'a> Parser<'a> {
    /// Reads every rule, and returns the index of `root`. Of two rules with one name, the last counts.
    fn grammar(&mut self) -> Result<usize, Error> {
        self.skip_space();
        while !self.rest.is_empty() {
            if !starts_rule(self.rest) {
                return Err(self.error(self.rest, "expected a rule, as in `name ::= \"text\"`"));
            }
            let index = self.name();
            self.skip_space();
            self.eat("::=");
            self.rules[index] = self.alternatives(0)?;
        }
        let undefined = self.named.iter().filter(|(_, (index, _))| self.rules[*index].is_empty());
        if let Some((name, (_, at))) = undefined.min_by_key(|(_, (index, _))| *index) {
            return Err(self.error(at, &format!("the rule `{name}` is not defined")));
        }
        match self.named.get("root") {
            Some(&(index, _)) => Ok(index),
            None => Err(Error::Grammar("a GBNF grammar needs a rule called `root`".into())),
        }
    }

    /// Reads up to a closing parenthesis, the next rule, or the end.
    fn alternatives(&mut self, nesting: usize) -> Result<Rule, Error> {
        let mut alternatives = Vec::new();
        let mut sequence = Vec::new();
        loop {
            self.skip_space();
            if self.rest.is_empty() || self.rest.starts_with(')') || starts_rule(self.rest) {
                alternatives.push(sequence);
                return Ok(alternatives);
            }
            if self.eat("|") {
                alternatives.push(std::mem::take(&mut sequence));
                continue;
            }
            let mut item = self.item(nesting)?;
            while let Some(repeat) = self.repetition()? {
                item = self.repeated(item, repeat);
            }
            sequence.push(item);
        }
    }

    fn item(&mut self, nesting: usize) -> Result<Item, Error> {
        let start = self.rest;
        if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.character(start)?);
            }
            // A longer text gets a rule of its own, so that it can become a terminal.
            if text.chars().count() > 1 {
                return Ok(Item::Rule(self.add(vec![vec![Item::Text(text)]]), Repeat::ONCE));
            }
            Ok(Item::Text(text))
        } else if self.eat("[") {
            self.class(start)
        } else if self.eat(".") {
            Ok(Item::Class("(?s:.)".into(), CharSet::MAX))
        } else if self.eat("(") {
            if nesting == MAX_NESTING {
                return Err(self.error(start, &format!("groups are nested more than {MAX_NESTING} deep")));
            }
            let group = self.alternatives(nesting + 1)?;
            if !self.eat(")") {
                return Err(self.error(start, "`(` is not closed"));
            }
            Ok(Item::Rule(self.add(group), Repeat::ONCE))
        } else if start.starts_with(['<', '!']) {
            self.tokens()
        } else if start.starts_with(is_in_name) {
            Ok(Item::Rule(self.name(), Repeat::ONCE))
        } else {
            Err(self.error(start, "expected a string, a character class, a group or a rule's name"))
        }
    }

    /// Reads a character class after its `[`, which is at `start`.
    fn class(&mut self, start: &str) -> Result<Item, Error> {
        let negation = if self.eat("^") { "^" } else { "" };
        let mut ranges = String::new();
        let mut set = 0;
        while !self.eat("]") {
            let first = self.character(start)?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let last = if is_range { self.character(start)? } else { first };
            if last < first {
                return Err(self.error(start, "a range of characters ends before it starts"));
            }
            ranges += &format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(first), u32::from(last));
            set |= char_set(first, last);
        }
        if ranges.is_empty() {
            return Err(self.error(start, "a character class is empty"));
        }
        let set = if negation.is_empty() { set } else { !set | BEYOND_ASCII };
        Ok(Item::Class(format!("[{negation}{ranges}]"), set))
    }

    /// Reads one character, which may be escaped, of the string or class that opens at `start`.
    fn character(&mut self, start: &str) -> Result<char, Error> {
        let at = self.rest;
        let is_escaped = self.eat("\\");
        let Some(character) = self.rest.chars().next() else {
            return Err(self.error(start, "a string or a character class is not closed"));
        };
        self.rest = &self.rest[character.len_utf8()..];
        let digits = match character {
            _ if !is_escaped => return Ok(character),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ if character.is_ascii_punctuation() => return Ok(character),
            _ => return Err(self.error(at, "unknown escape")),
        };
        let code = self.rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let Some(character) = code.and_then(char::from_u32) else {
            return Err(self.error(at, &format!("expected a character's code in {digits} hex digits")));
        };
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    /// Reads `<name>` or `<[ids]>`, which `!` negates.
    fn tokens(&mut self) -> Result<Item, Error> {
        let start = self.rest;
        let negation = if self.eat("!") { "^" } else { "" };
        let Some(end) = self.rest.find('>').filter(|_| self.rest.starts_with('<')) else {
            return Err(self.error(start, "expected a token, as in `<name>` or `<[id]>`"));
        };
        let (token, rest) = self.rest.split_at(end + 1);
        self.rest = rest;
        if let Some(ids) = token.strip_prefix("<[").and_then(|inner| inner.strip_suffix("]>")) {
            let is_id = |id: &str| id.parse().is_ok_and(|id: usize| id < self.vocabulary.vocab_size());
            if !ids.split([',', '-']).all(is_id) {
                return Err(self.error(start, "expected ids of the model's tokens"));
            }
            return Ok(Item::Tokens(format!("<[{negation}{ids}]>")));
        }
        let special = [&[TokTrie::SPECIAL_TOKEN_MARKER], token.as_bytes()].concat();
        match self.vocabulary.token_id(&special).or_else(|| self.vocabulary.token_id(token.as_bytes())) {
            Some(id) => Ok(Item::Tokens(format!("<[{negation}{id}]>"))),
            None => Err(self.error(start, "the model has no such token")),
        }
    }

    /// Reads a repetition operator, if one is next.
    fn repetition(&mut self) -> Result<Option<Repeat>, Error> {
        self.skip_space();
        for (operator, least, most) in [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))] {
            if self.eat(operator) {
                return Ok(Some(Repeat { least, most }));
            }
        }
        let start = self.rest;
        if !self.eat("{") {
            return Ok(None);
        }
        let (counts, rest) = self.rest.split_once('}').unwrap_or_default();
        self.rest = rest;
        let (least, most) = counts.split_once(',').unwrap_or((counts, counts));
        match (least.trim().parse(), most.trim().parse()) {
            (Ok(least), _) if most.trim().is_empty() => Ok(Some(Repeat { least, most: None })),
            (Ok(least), Ok(most)) if least <= most => Ok(Some(Repeat { least, most: Some(most) })),
            _ => Err(self.error(start, "expected `{m}`, `{m,}`, or `{m,n}` with m at most n")),
        }
    }

    /// Puts a repetition into a rule of its own, so that it can become a terminal.
    fn repeated(&mut self, item: Item, repeat: Repeat) -> Item {
        let index = match item {
            _ if repeat.most == Some(0) => return Item::Text(String::new()),
            Item::Rule(index, Repeat::ONCE) => index,
            _ => self.add(vec![vec![item]]),
        };
        Item::Rule(self.add(vec![vec![Item::Rule(index, repeat)]]), Repeat::ONCE)
    }

    /// Reads a rule's name, and returns the rule's index.
    fn name(&mut self) -> usize {
        let start = self.rest;
        self.rest = start.trim_start_matches(is_in_name);
        let name = &start[..start.len() - self.rest.len()];
        if let Some(&(index, _)) = self.named.get(name) {
            return index;
        }
        let index = self.add(Rule::new());
        self.named.insert(name, (index, start));
        index
    }

    fn add(&mut self, rule: Rule) -> usize {
        self.rules.push(rule);
        self.rules.len() - 1
    }

    /// Skips white space and comments.
    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.eat("#") {
            self.rest =
                self.rest.trim_start_matches(|character| !matches!(character, '\n' | '\r')).trim_start();
        }
    }

    fn eat(&mut self, prefix: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(prefix) else { return false };
        self.rest = rest;
        true
    }

    /// An error about the place where `at`, a tail of the source, begins.
    fn error(&self, at: &str, problem: &str) -> Error {
        let line = 1 + self.source[..self.source.len() - at.len()].matches('\n').count();
        let excerpt: String = at.lines().next().unwrap_or_default().chars().take(20).collect();
        Error::Grammar(format!("GBNF line {line}, at `{excerpt}`: {problem}"))
    }
}
