//! Translates values as models write them into JSON: JSON itself, Python's literals, or Gemma's notation.
//!
//! The JSON is written while the value is read. When the text runs out, what has been written is the start of
//! the final JSON, whatever follows. Numbers are copied digit for digit, so none is rounded.

use std::collections::HashSet;

use serde_json::Value;

use super::call_format::GEMMA_QUOTE;
use super::cursor::{Cursor, ParseError, ParseResult};

/// The deepest nesting of a value. It bounds the recursion, and is well within what JSON parsers accept.
const MAX_DEPTH: usize = 100;

/// The words that are values, each with its JSON.
const KEYWORDS: &[(&str, &str)] = &[
    ("true", "true"),
    ("false", "false"),
    ("null", "null"),
    ("True", "true"),
    ("False", "false"),
    ("None", "null"),
];

/// Parses `text` as exactly one value.
pub(super) fn parse(text: &str) -> Option<Value> {
    serde_json::from_str(&to_json(text)?).ok()
}

/// The JSON of `text`, if it is exactly one value.
pub(super) fn to_json(text: &str) -> Option<String> {
    let mut cursor = Cursor { rest: text, is_whole: true };
    let mut json = String::new();
    value(&mut cursor, &mut json).ok()?;
    cursor.rest.trim().is_empty().then_some(json)
}

/// Whether `start` could be the start of a number or a keyword.
pub(super) fn may_start_scalar(start: &str) -> bool {
    let word = start.trim();
    KEYWORDS.iter().any(|(keyword, _)| keyword.starts_with(word))
        || word.chars().all(|character| "0123456789+-.eE".contains(character))
}

/// Reads one value, and appends its JSON to `json`.
pub(super) fn value(cursor: &mut Cursor, json: &mut String) -> ParseResult<()> {
    nested(cursor, json, 0)
}

/// Reads an object, and appends its JSON without the closing brace.
pub(super) fn unclosed_object(cursor: &mut Cursor, json: &mut String) -> ParseResult<()> {
    cursor.expect("{")?;
    members(cursor, json, 0)
}

/// Reads a key, with or without quotes, and the colon after it.
pub(super) fn key(cursor: &mut Cursor) -> ParseResult<String> {
    let key = match string(cursor)? {
        Some(key) => key,
        None => cursor.name_before(":")?.to_owned(),
    };
    cursor.eat(":")?;
    Ok(key)
}

/// Reads a quoted string, if one comes next.
pub(super) fn string(cursor: &mut Cursor) -> ParseResult<Option<String>> {
    let Some(quote) = opening_quote(cursor)? else { return Ok(None) };
    let mut text = String::new();
    decode(cursor, quote, |_| Ok(true), &mut text)?;
    Ok(Some(text))
}

/// Reads a string after its opening `quote`, and appends its JSON. The string ends at the first unescaped
/// `quote` after which `follows` holds.
pub(super) fn quoted(
    cursor: &mut Cursor,
    quote: &str,
    follows: impl Fn(Cursor) -> ParseResult<bool>,
    json: &mut String,
) -> ParseResult<()> {
    let mut text = String::new();
    let outcome = decode(cursor, quote, follows, &mut text);
    write_unclosed_string(json, &text);
    outcome?;
    json.push('"');
    Ok(())
}

/// Consumes the quotation mark that comes next, if one does.
pub(super) fn opening_quote(cursor: &mut Cursor) -> ParseResult<Option<&'static str>> {
    for quote in [GEMMA_QUOTE, "\"", "'"] {
        if cursor.eat(quote)? {
            return Ok(Some(quote));
        }
    }
    Ok(None)
}

/// Appends the key of an object's next member.
pub(super) fn write_key(json: &mut String, key: &str) {
    write_comma(json);
    write_unclosed_string(json, key);
    json.push_str("\":");
}

/// Like [`write_key`], and adds `key` to the object's `keys`. A repeated key is malformed: its value is in doubt.
pub(super) fn write_new_key(json: &mut String, key: &str, keys: &mut HashSet<String>) -> ParseResult<()> {
    if !keys.insert(key.to_owned()) {
        return Err(ParseError::Malformed);
    }
    write_key(json, key);
    Ok(())
}

/// Appends `text` as a JSON string without the closing quote.
pub(super) fn write_unclosed_string(json: &mut String, text: &str) {
    json.push_str(&Value::from(text).to_string());
    json.pop();
}

/// Appends the comma before an item or a member, unless it is the first.
fn write_comma(json: &mut String) {
    if !json.ends_with(['{', '[']) {
        json.push(',');
    }
}

fn nested(cursor: &mut Cursor, json: &mut String, depth: usize) -> ParseResult<()> {
    if depth > MAX_DEPTH {
        return Err(ParseError::Malformed);
    }
    if cursor.eat("[")? {
        json.push('[');
        cursor.list("]", |cursor| {
            write_comma(json);
            nested(cursor, json, depth + 1)
        })?;
        json.push(']');
    } else if cursor.eat("{")? {
        members(cursor, json, depth)?;
        json.push('}');
    } else if let Some(quote) = opening_quote(cursor)? {
        quoted(cursor, quote, |_| Ok(true), json)?;
    } else {
        json.push_str(scalar(cursor.word()?)?);
    }
    Ok(())
}

/// Reads an object after its opening brace, and appends its JSON without the closing brace.
fn members(cursor: &mut Cursor, json: &mut String, depth: usize) -> ParseResult<()> {
    json.push('{');
    let mut keys = HashSet::new();
    cursor.list("}", |cursor| {
        write_new_key(json, &key(cursor)?, &mut keys)?;
        nested(cursor, json, depth + 1)
    })
}

/// The JSON of a keyword or a number.
fn scalar(word: &str) -> ParseResult<&str> {
    if let Some((_, json)) = KEYWORDS.iter().find(|(keyword, _)| *keyword == word) {
        return Ok(json);
    }
    match serde_json::from_str::<serde_json::Number>(word) {
        Ok(_) => Ok(word),
        Err(_) => Err(ParseError::Malformed),
    }
}

/// Reads a string after its opening `quote`, and appends each character to `text` once it is certain.
fn decode(
    cursor: &mut Cursor,
    quote: &str,
    follows: impl Fn(Cursor) -> ParseResult<bool>,
    text: &mut String,
) -> ParseResult<()> {
    loop {
        // Only these characters can begin an escape or a quotation mark.
        let plain_bytes = cursor.rest.find(['\\', '"', '\'', '<']).unwrap_or(cursor.rest.len());
        text.push_str(&cursor.rest[..plain_bytes]);
        cursor.rest = &cursor.rest[plain_bytes..];

        let mut ahead = *cursor;
        if ahead.eat_here(quote)? && follows(ahead)? {
            *cursor = ahead;
            return Ok(());
        }
        match cursor.char()? {
            // Gemma's strings have no escapes. As in Python, a backslash that starts no escape stays.
            '\\' if quote != GEMMA_QUOTE => text.push(escape(cursor, quote)?.unwrap_or('\\')),
            character => text.push(character),
        }
    }
}

/// Consumes what follows a backslash, if that is an escape, and returns the character that it stands for.
fn escape(cursor: &mut Cursor, quote: &str) -> ParseResult<Option<char>> {
    let mut ahead = *cursor;
    let character = match ahead.char()? {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        'b' => Some('\u{8}'),
        'f' => Some('\u{c}'),
        '/' if quote == "\"" => Some('/'),
        same @ ('\\' | '"' | '\'') => Some(same),
        'x' => hexadecimal(&mut ahead, 2)?.and_then(char::from_u32),
        'U' => hexadecimal(&mut ahead, 8)?.and_then(char::from_u32),
        'u' => utf16_escape(&mut ahead)?,
        _ => None,
    };
    if character.is_some() {
        *cursor = ahead;
    }
    Ok(character)
}

/// Reads the digits of a `\u` escape, and the second escape of a surrogate pair. A lone surrogate gives U+FFFD.
fn utf16_escape(cursor: &mut Cursor) -> ParseResult<Option<char>> {
    let Some(first) = hexadecimal(cursor, 4)? else { return Ok(None) };
    if let Some(character) = char::from_u32(first) {
        return Ok(Some(character));
    }
    let mut ahead = *cursor;
    if ahead.eat_here("\\u")?
        && let Some(second) = hexadecimal(&mut ahead, 4)?
        && let Some(Ok(character)) = char::decode_utf16([first as u16, second as u16]).next()
    {
        *cursor = ahead;
        return Ok(Some(character));
    }
    Ok(Some(char::REPLACEMENT_CHARACTER))
}

fn hexadecimal(cursor: &mut Cursor, digits: usize) -> ParseResult<Option<u32>> {
    let mut number = 0;
    for _ in 0..digits {
        let Some(digit) = cursor.char()?.to_digit(16) else { return Ok(None) };
        number = number * 16 + digit;
    }
    Ok(Some(number))
}
