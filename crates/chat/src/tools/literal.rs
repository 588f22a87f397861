//! Values as models write them: JSON, Python's literals, or Gemma's notation.

use serde_json::{Map, Value};

use super::call_format::GEMMA_QUOTE;
use super::cursor::{Cursor, ParseError, ParseResult};

/// The deepest nesting of a value. It bounds the recursion, and is well within what JSON parsers accept.
const MAX_DEPTH: usize = 100;

/// Parses `text` as exactly one value.
pub(super) fn parse(text: &str) -> Option<Value> {
    let mut cursor = Cursor { rest: text, is_whole: true };
    value(&mut cursor).ok().filter(|_| cursor.rest.trim().is_empty())
}

pub(super) fn value(cursor: &mut Cursor) -> ParseResult<Value> {
    nested(cursor, 0)
}

/// An object that may lack its last brace, if it ends in another object and `tag` follows that.
pub(super) fn object_before(cursor: &mut Cursor, tag: &str) -> ParseResult<Value> {
    cursor.expect("{")?;
    let mut object = Map::new();
    while !cursor.eat("}")? {
        let (key, value) = entry(cursor, 1)?;
        let lacks_brace = value.is_object() && cursor.peek(tag)?;
        object.insert(key, value);
        if lacks_brace {
            break;
        }
        if !cursor.eat(",")? && !cursor.peek("}")? {
            return Err(ParseError::Malformed);
        }
    }
    Ok(object.into())
}

/// A key, with or without quotes, and its value.
fn entry(cursor: &mut Cursor, depth: usize) -> ParseResult<(String, Value)> {
    let key = match string(cursor)? {
        Some(key) => key,
        None => cursor.name_before(":")?.to_owned(),
    };
    cursor.eat(":")?;
    Ok((key, nested(cursor, depth)?))
}

fn nested(cursor: &mut Cursor, depth: usize) -> ParseResult<Value> {
    if depth > MAX_DEPTH {
        return Err(ParseError::Malformed);
    }
    if cursor.eat("[")? {
        return cursor.list("]", |cursor| nested(cursor, depth + 1)).map(Value::Array);
    }
    if cursor.eat("{")? {
        return cursor.list("}", |cursor| entry(cursor, depth + 1)).map(Value::from_iter);
    }
    if let Some(text) = string(cursor)? {
        return Ok(text.into());
    }
    match cursor.word()? {
        "True" => Ok(true.into()),
        "False" => Ok(false.into()),
        "None" => Ok(Value::Null),
        word => serde_json::from_str(word).map_err(|_| ParseError::Malformed),
    }
}

/// Parses a quoted string, if one comes next.
fn string(cursor: &mut Cursor) -> ParseResult<Option<String>> {
    if cursor.eat(GEMMA_QUOTE)? {
        return Ok(Some(cursor.until(GEMMA_QUOTE)?.to_owned()));
    }
    for (quote, mark) in [("\"", '"'), ("'", '\'')] {
        if cursor.eat(quote)? {
            return quoted(cursor, mark, |_| Ok(true)).map(Some);
        }
    }
    Ok(None)
}

/// Parses a string after its opening quote. It ends at the first unescaped `quote` after which `follows` holds.
pub(super) fn quoted(
    cursor: &mut Cursor,
    quote: char,
    follows: impl Fn(Cursor) -> ParseResult<bool>,
) -> ParseResult<String> {
    // The string is built in UTF-16, because `\u` escapes are UTF-16 code units.
    let mut units = Vec::new();
    loop {
        let character = match cursor.char()? {
            character if character == quote && follows(*cursor)? => {
                return Ok(String::from_utf16_lossy(&units));
            }
            '\\' => match cursor.char()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'b' => '\u{8}',
                'f' => '\u{c}',
                '/' if quote == '"' => '/',
                same @ ('\\' | '"' | '\'') => same,
                other => {
                    let escaped = match other {
                        'u' => hexadecimal(cursor, 4)?,
                        'x' => hexadecimal(cursor, 2)?,
                        _ => None,
                    };
                    // As in Python, a backslash that starts no escape stays.
                    units.push(escaped.unwrap_or(u16::from(b'\\')));
                    if escaped.is_some() {
                        continue;
                    }
                    other
                }
            },
            character => character,
        };
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
}

fn hexadecimal(cursor: &mut Cursor, digits: usize) -> ParseResult<Option<u16>> {
    let mut ahead = *cursor;
    let mut number = 0;
    for _ in 0..digits {
        let Some(digit) = ahead.char()?.to_digit(16) else { return Ok(None) };
        number = number * 16 + digit as u16;
    }
    *cursor = ahead;
    Ok(Some(number))
}
