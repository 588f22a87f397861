//! Reads the arguments of tool calls in the XML-like formats, where each value lies between two tags.
//!
//! These formats escape nothing, so a tag inside a value is either a quotation or a sign that the model
//! forgot to close the value. A reading in which the tags balance is preferred. If there is none, the value
//! ends where the next argument begins or the call ends. A call whose meaning is still in doubt is malformed.

use std::collections::HashMap;

use serde_json::Value;

use super::cursor::{Cursor, ParseError, ParseResult};
use super::schema::Parameter;
use super::{CallFormat, literal};

/// The tags of one XML-like format.
pub(super) struct TagSyntax {
    format: CallFormat,
    call_open: &'static str,
    call_close: &'static str,
    /// The start of the tag that names an argument and opens its value.
    value_open: &'static str,
    value_close: &'static str,
    /// The tags that can follow `value_close`.
    after_value: &'static [&'static str],
    /// The tags that can follow `call_close`.
    after_call: &'static [&'static str],
}

pub(super) const QWEN: TagSyntax = TagSyntax {
    format: CallFormat::Qwen,
    call_open: "<function=",
    call_close: "</function>",
    value_open: "<parameter=",
    value_close: "</parameter>",
    after_value: &["<parameter", "</function>", "</tool_call>"],
    after_call: &["</tool_call>", "<tool_call>", "<function="],
};

pub(super) const MINICPM: TagSyntax = TagSyntax {
    format: CallFormat::MiniCpm,
    call_open: "<function name=",
    call_close: "</function>",
    value_open: "<param",
    value_close: "</param>",
    after_value: &["<param", "</function>"],
    after_call: &["<function"],
};

pub(super) const GLM: TagSyntax = TagSyntax {
    format: CallFormat::Glm,
    call_open: "<tool_call>",
    call_close: "</tool_call>",
    value_open: "<arg_key>",
    value_close: "</arg_value>",
    after_value: &["<arg_key>", "</tool_call>"],
    after_call: &["<tool_call>"],
};

const CDATA_OPEN: &str = "<![CDATA[";
const CDATA_CLOSE: &str = "]]>";

enum Tag<'a> {
    CallOpen,
    CallClose,
    /// Opens the value of the argument with this name.
    ValueOpen(&'a str),
    ValueClose,
}

/// A tag that comes after the start of a value.
struct FoundTag<'a> {
    tag: Tag<'a>,
    /// The text from the start of the value to the tag.
    before: &'a str,
    /// A cursor at the start of the tag.
    at: Cursor<'a>,
    /// A cursor at the end of the tag.
    after: Cursor<'a>,
}

impl FoundTag<'_> {
    fn starts_line(&self) -> bool {
        self.before.ends_with('\n')
    }
}

/// What an opening tag inside a value is, judged by its name and its place in the line.
#[derive(PartialEq)]
enum Opening {
    NextArgument,
    Quotation,
    Ambiguous,
}

impl TagSyntax {
    /// Reads arguments for as long as they come, and appends their JSON without the closing brace.
    /// `schema` is the JSON Schema of the tool's parameters.
    pub fn arguments(
        &self,
        cursor: &mut Cursor,
        schema: &Value,
        is_constrained: bool,
        json: &mut String,
    ) -> ParseResult<()> {
        json.push('{');
        let mut values = HashMap::new();
        loop {
            let space = cursor.skip_space();
            let Some(key) = self.key(cursor)? else { return Ok(()) };
            let parameter = Parameter::of(schema, key);
            let reader = ValueReader {
                syntax: self,
                start: *cursor,
                key,
                schema,
                earlier: &values,
                is_block: self.format == CallFormat::Qwen && cursor.rest.starts_with('\n'),
                is_spaced: self.format != CallFormat::Qwen && !space.is_empty(),
            };
            let value = if is_constrained && parameter.bare().is_none() {
                // The grammar made this value JSON, and made the model close it.
                let text = cursor.until_followed(self.value_close, |next| next.peek_any(self.after_value))?;
                literal::to_json(text).unwrap_or_else(|| bare_to_json(parameter, self.without_layout(text)))
            } else {
                let outcome = reader.read(cursor);
                if outcome == Err(ParseError::NeedsMore) && !values.contains_key(key) {
                    let start = reader.certain_start();
                    if stays_string(parameter, start) {
                        literal::write_key(json, key);
                        literal::write_unclosed_string(json, start);
                    }
                }
                bare_to_json(parameter, self.without_layout(outcome?))
            };
            match values.get(key) {
                Some(earlier) if *earlier == value => {}
                Some(_) => return Err(ParseError::Malformed),
                None => {
                    literal::write_key(json, key);
                    json.push_str(&value);
                    values.insert(key, value);
                }
            }
        }
    }

    /// Qwen's format puts one newline on each side of a value.
    fn without_layout<'a>(&self, text: &'a str) -> &'a str {
        if self.format != CallFormat::Qwen {
            return text;
        }
        let text = text.strip_prefix('\n').unwrap_or(text);
        text.strip_suffix('\n').unwrap_or(text)
    }

    /// If the tag that opens a value comes next, consumes it and returns the argument's name.
    fn key<'a>(&self, cursor: &mut Cursor<'a>) -> ParseResult<Option<&'a str>> {
        let mut ahead = *cursor;
        if !ahead.eat_here(self.value_open)? {
            return Ok(None);
        }
        match self.rest_of_key(&mut ahead) {
            Ok(key) => {
                *cursor = ahead;
                Ok(Some(key))
            }
            Err(ParseError::Malformed) => Ok(None),
            Err(ParseError::NeedsMore) => Err(ParseError::NeedsMore),
        }
    }

    fn rest_of_key<'a>(&self, cursor: &mut Cursor<'a>) -> ParseResult<&'a str> {
        match self.format {
            CallFormat::MiniCpm => {
                cursor.expect("name=\"")?;
                cursor.name_until("\">")
            }
            CallFormat::Glm => {
                let key = cursor.name_before("<")?;
                cursor.eat("</arg_key>")?;
                cursor.expect("<arg_value>")?;
                Ok(key)
            }
            _ => cursor.name_until(">"),
        }
    }

    /// Consumes the tag that comes next, if one does.
    fn tag<'a>(&self, cursor: &mut Cursor<'a>) -> ParseResult<Option<Tag<'a>>> {
        if cursor.eat_here(self.value_close)? {
            Ok(Some(Tag::ValueClose))
        } else if cursor.eat_here(self.call_close)? {
            Ok(Some(Tag::CallClose))
        } else if cursor.eat_here(self.call_open)? {
            Ok(Some(Tag::CallOpen))
        } else {
            Ok(self.key(cursor)?.map(Tag::ValueOpen))
        }
    }
}

/// The JSON of an argument that is written as bare text.
fn bare_to_json(parameter: Parameter, text: &str) -> String {
    match parameter.convert(text) {
        value @ Value::String(_) => value.to_string(),
        // The text has every digit of a number, which the value may have rounded.
        value => literal::to_json(text).unwrap_or_else(|| value.to_string()),
    }
}

/// Whether bare text that begins with `start` stays a string, however it goes on.
fn stays_string(parameter: Parameter, start: &str) -> bool {
    match start.trim_start().chars().next() {
        Some('{') => parameter.convert("{}").is_string(),
        Some('[') => parameter.convert("[]").is_string(),
        _ => !literal::may_start_scalar(start),
    }
}

/// Finds the end of one argument's value.
struct ValueReader<'a, 'b> {
    syntax: &'b TagSyntax,
    /// A cursor at the start of the value.
    start: Cursor<'a>,
    key: &'a str,
    schema: &'b Value,
    /// The arguments of this call that came before.
    earlier: &'b HashMap<&'a str, String>,
    /// Whether the opening tag ends its line. The call's other tags then have lines of their own too.
    is_block: bool,
    /// Whether the model puts white space between arguments, which is then no part of an unclosed value.
    is_spaced: bool,
}

impl<'a> ValueReader<'a, '_> {
    /// Returns the text of the value, and moves `cursor` past it and any closing tag.
    fn read(&self, cursor: &mut Cursor<'a>) -> ParseResult<&'a str> {
        if self.syntax.format == CallFormat::MiniCpm && cursor.eat_here(CDATA_OPEN)? {
            return self.cdata(cursor);
        }
        let end = match self.balanced_end()? {
            Some(end) => end,
            None => self.unbalanced_end()?,
        };
        if let Tag::ValueClose = end.tag {
            *cursor = end.after;
            return Ok(end.before);
        }
        *cursor = end.at;
        Ok(if self.is_spaced { end.before.trim_end() } else { end.before })
    }

    /// The text that an unfinished value begins with, wherever it turns out to end.
    fn certain_start(&self) -> &'a str {
        let mut cursor = self.start;
        if self.syntax.format == CallFormat::MiniCpm {
            match cursor.eat_here(CDATA_OPEN) {
                Ok(true) => {
                    let end = cursor.rest.find(CDATA_CLOSE).unwrap_or(cursor.rest.len());
                    return cursor.rest[..end].trim_end_matches(']');
                }
                Ok(false) => {}
                Err(_) => return "",
            }
        }
        // Any tag may end the value, and the white space before that tag may be layout.
        let text = cursor.rest;
        let may_be_tag = |&at: &usize| {
            let mut ahead = Cursor { rest: &text[at..], ..cursor };
            !matches!(self.syntax.tag(&mut ahead), Ok(None))
        };
        let end = text.match_indices('<').map(|(at, _)| at).find(may_be_tag).unwrap_or(text.len());
        self.syntax.without_layout(text[..end].trim_end())
    }

    /// Reads the rest of a CDATA section, and the closing tag if the model wrote it.
    fn cdata(&self, cursor: &mut Cursor<'a>) -> ParseResult<&'a str> {
        let syntax = self.syntax;
        let text = cursor.until_followed(CDATA_CLOSE, |mut next| {
            next.eat(syntax.value_close)?;
            next.peek_any(syntax.after_value)
        })?;
        // A section that the model did not end runs on into a later argument's section.
        if text.contains("\"><![CDATA[") {
            return Err(ParseError::Malformed);
        }
        cursor.eat(syntax.value_close)?;
        Ok(text)
    }

    /// The first closing tag that matches no opening tag in the value, and after which the call goes on.
    fn balanced_end(&self) -> ParseResult<Option<FoundTag<'a>>> {
        let mut open_tags = Vec::new();
        let mut cursor = self.start;
        while let Some(found) = self.next_tag(&mut cursor)? {
            match found.tag {
                Tag::ValueOpen(key) => open_tags.push(self.opening(key, &found)),
                Tag::ValueClose => {
                    let call_goes_on = found.after.peek_any(self.syntax.after_value)?;
                    let is_doubled = found.after.peek(self.syntax.value_close)?;
                    let is_in_place = found.starts_line() || !self.is_block;
                    match open_tags.pop() {
                        None if call_goes_on => return Ok(Some(found)),
                        // The tag is either a slip or the last line of the value.
                        None if is_doubled && is_in_place => return Err(ParseError::Malformed),
                        // Either this value quotes an argument, or it is unclosed and the next quotes a tag.
                        Some(Opening::NextArgument) if !call_goes_on && !found.starts_line() => {
                            return Err(ParseError::Malformed);
                        }
                        _ => {}
                    }
                }
                Tag::CallOpen | Tag::CallClose => {}
            }
        }
        Ok(None)
    }

    /// The tag that ends a value which is unclosed, or which quotes an opening tag alone.
    fn unbalanced_end(&self) -> ParseResult<FoundTag<'a>> {
        let mut has_call_open = false;
        let mut cursor = self.start;
        while let Some(found) = self.next_tag(&mut cursor)? {
            let is_certain = match found.tag {
                Tag::CallOpen => {
                    has_call_open = true;
                    continue;
                }
                Tag::ValueOpen(key) => match self.opening(key, &found) {
                    Opening::NextArgument => !has_call_open,
                    Opening::Quotation => continue,
                    Opening::Ambiguous => false,
                },
                Tag::CallClose if self.ends_call(&found)? => !has_call_open,
                Tag::CallClose => continue,
                Tag::ValueClose => found.starts_line() && found.after.peek_any(self.syntax.after_value)?,
            };
            return if is_certain { Ok(found) } else { Err(ParseError::Malformed) };
        }
        Err(ParseError::Malformed)
    }

    /// Moves `cursor` past the next tag. `None` means that the whole reply has no more.
    fn next_tag(&self, cursor: &mut Cursor<'a>) -> ParseResult<Option<FoundTag<'a>>> {
        while let Some(offset) = cursor.rest.find('<') {
            cursor.rest = &cursor.rest[offset..];
            let at = *cursor;
            if let Some(tag) = self.syntax.tag(cursor)? {
                let before = &self.start.rest[..self.start.rest.len() - at.rest.len()];
                return Ok(Some(FoundTag { tag, before, at, after: *cursor }));
            }
            cursor.char()?;
        }
        if cursor.is_whole { Ok(None) } else { Err(ParseError::NeedsMore) }
    }

    fn opening(&self, key: &str, found: &FoundTag) -> Opening {
        let ends_line = found.after.rest.starts_with('\n');
        if self.is_block && !found.starts_line() && !ends_line {
            return Opening::Quotation;
        }
        let is_in_place = !self.is_block || (found.starts_line() && ends_line);
        let is_new = key != self.key && !self.earlier.contains_key(key);
        let is_declared = self.schema["properties"].as_object().is_none_or(|names| names.contains_key(key));
        if is_in_place && is_new && is_declared { Opening::NextArgument } else { Opening::Ambiguous }
    }

    /// Whether a call's closing tag is followed by what follows a call.
    fn ends_call(&self, found: &FoundTag) -> ParseResult<bool> {
        let ends_reply = found.after.rest.trim().is_empty() && (found.starts_line() || !self.is_block);
        Ok(ends_reply || found.after.peek_any(self.syntax.after_call)?)
    }
}
