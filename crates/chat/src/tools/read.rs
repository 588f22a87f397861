//! Parses the tool calls that a model writes, in each format.

use serde_json::{Map, Value};

use super::cursor::{Cursor, ParseError, ParseResult};
use super::tagged::{self, TagSyntax};
use super::{CallFormat, Tool, literal};

/// A function's name and arguments.
type Call = (String, Map<String, Value>);

/// The keys of a call in JSON that hold no argument.
const CALL_KEYS: &[&str] = &["name", "type", "id", "call_id", "index"];

/// The tools that one reply may call, and how.
#[derive(Clone, Debug)]
pub(crate) struct Toolset {
    pub format: CallFormat,
    pub tools: Vec<Tool>,
    pub is_parallel: bool,
    /// Whether a grammar holds the calls to their schemas.
    pub is_constrained: bool,
}

impl Toolset {
    /// The texts that can begin a call, given whether the answer has text before them.
    pub fn openers(&self, follows_text: bool) -> &'static [&'static str] {
        match self.format {
            CallFormat::Llama if follows_text => &[],
            CallFormat::Llama => self.format.openers(),
            // The grammar checks only the calls that begin in the usual way.
            _ if self.is_constrained => &self.format.openers()[..1],
            // Models sometimes leave out `<tool_call>`.
            CallFormat::Hermes if !follows_text => &["<tool_call>", "{"],
            CallFormat::Qwen => &["<tool_call>", "<function="],
            _ => self.format.openers(),
        }
    }

    /// Whether `opener` begins a call that lacks its opening tag. Such a call must start a line.
    pub fn is_untagged(&self, opener: &str) -> bool {
        !self.format.openers().contains(&opener)
    }

    /// The calls at the start of `text`, which begins with `opener`, and how many bytes they take.
    pub fn read(&self, text: &str, opener: &str, is_whole: bool) -> ParseResult<(Vec<Call>, usize)> {
        let is_untagged = self.is_untagged(opener);
        let body = if is_untagged || opener == "{" { text } else { &text[opener.len()..] };
        let cursor = &mut Cursor { rest: body, is_whole };
        let calls = match self.format {
            CallFormat::Hermes if is_untagged => vec![untagged_hermes(cursor)?],
            CallFormat::Hermes => hermes(cursor)?,
            CallFormat::Qwen => self.qwen(cursor)?,
            CallFormat::MiniCpm => vec![self.minicpm(cursor)?],
            CallFormat::Glm => vec![self.glm(cursor)?],
            CallFormat::Mistral { .. } => vec![mistral(cursor)?],
            CallFormat::Llama | CallFormat::MistralList | CallFormat::Granite => json_calls(cursor)?,
            CallFormat::Gemma => vec![gemma(cursor)?],
            CallFormat::Lfm => lfm(cursor, self.is_constrained)?,
        };
        // Where no tag marks a call, only the name of an offered tool tells it from an answer.
        let needs_known_name = is_untagged || self.format == CallFormat::Llama;
        if calls.is_empty() || (needs_known_name && calls.iter().any(|(name, _)| self.tool(name).is_none())) {
            return Err(ParseError::Malformed);
        }
        Ok((calls, text.len() - cursor.rest.len()))
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name() == name)
    }

    /// Reads the arguments of a call to `name` in an XML-like format.
    fn tagged_call(&self, cursor: &mut Cursor, name: &str, syntax: &TagSyntax) -> ParseResult<Call> {
        let schema = self.tool(name).and_then(Tool::parameters).unwrap_or(&Value::Null);
        Ok((name.to_owned(), syntax.arguments(cursor, schema, self.is_constrained)?))
    }

    fn qwen(&self, cursor: &mut Cursor) -> ParseResult<Vec<Call>> {
        let mut calls = Vec::new();
        while cursor.eat("<function=")? {
            let name = cursor.name_until(">")?;
            calls.push(self.tagged_call(cursor, name, &tagged::QWEN)?);
            // Models sometimes leave out `</function>`, or write it twice.
            if !cursor.peek("</tool_call>")? {
                cursor.expect("</function>")?;
                cursor.eat("</function>")?;
            }
        }
        cursor.close("</tool_call>", "<tool_call>")?;
        Ok(calls)
    }

    fn minicpm(&self, cursor: &mut Cursor) -> ParseResult<Call> {
        cursor.expect("name=\"")?;
        let name = cursor.name_until("\">")?;
        let call = self.tagged_call(cursor, name, &tagged::MINICPM)?;
        cursor.expect("</function>")?;
        Ok(call)
    }

    fn glm(&self, cursor: &mut Cursor) -> ParseResult<Call> {
        let name = cursor.name_before("<")?;
        let (name, arguments) = self.tagged_call(cursor, name, &tagged::GLM)?;
        cursor.expect("</tool_call>")?;
        // Prose such as "between <tool_call> and </tool_call>" has the shape of a call with no arguments.
        if arguments.is_empty() && self.tool(&name).is_none() {
            return Err(ParseError::Malformed);
        }
        Ok((name, arguments))
    }
}

fn hermes(cursor: &mut Cursor) -> ParseResult<Vec<Call>> {
    let calls = if cursor.peek("{")? {
        vec![json_call(&literal::object_before(cursor, "</tool_call>")?)?]
    } else {
        json_calls(cursor)?
    };
    cursor.close("</tool_call>", "<tool_call>")?;
    Ok(calls)
}

/// A Hermes call without `<tool_call>`. Only the end of the reply or another call may follow it.
fn untagged_hermes(cursor: &mut Cursor) -> ParseResult<Call> {
    // Checking the first key lets other JSON stream as text without delay.
    let mut ahead = *cursor;
    ahead.expect("{")?;
    ahead.expect("\"name\"")?;

    let call = literal::value(cursor)?;
    if call.get("arguments").is_none() {
        return Err(ParseError::Malformed);
    }
    if !cursor.peek("{")? {
        cursor.close("</tool_call>", "<tool_call>")?;
    }
    json_call(&call)
}

/// One call as a JSON object, or a list of them.
fn json_calls(cursor: &mut Cursor) -> ParseResult<Vec<Call>> {
    match literal::value(cursor)? {
        Value::Array(calls) => calls.iter().map(json_call).collect(),
        call => Ok(vec![json_call(&call)?]),
    }
}

/// Converts `{"name": N, "arguments": {…}}`, which may be wrapped as `{"type": "function", "function": …}`.
fn json_call(call: &Value) -> ParseResult<Call> {
    let fields = call.as_object().ok_or(ParseError::Malformed)?;
    let mut other_fields = fields.iter().filter(|(key, _)| !CALL_KEYS.contains(&key.as_str()));
    let payload = other_fields.next().map(|(key, value)| (key.as_str(), value));
    // A further key may be a misplaced argument, which the call would lose.
    if other_fields.next().is_some() {
        return Err(ParseError::Malformed);
    }
    let arguments = match payload {
        Some(("function", inner)) => return json_call(inner),
        None | Some(("arguments" | "parameters", Value::Null)) => Map::new(),
        Some(("arguments" | "parameters", Value::Object(arguments))) => arguments.clone(),
        Some(("arguments" | "parameters", Value::String(text))) => {
            serde_json::from_str(text).map_err(|_| ParseError::Malformed)?
        }
        Some(_) => return Err(ParseError::Malformed),
    };
    let name = call["name"].as_str().ok_or(ParseError::Malformed)?;
    Ok((name.to_owned(), arguments))
}

fn object(cursor: &mut Cursor) -> ParseResult<Map<String, Value>> {
    match literal::value(cursor)? {
        Value::Object(arguments) => Ok(arguments),
        _ => Err(ParseError::Malformed),
    }
}

fn mistral(cursor: &mut Cursor) -> ParseResult<Call> {
    let head = cursor.name_until("[ARGS]")?;
    if head.contains("[TOOL_CALLS]") {
        return Err(ParseError::Malformed);
    }
    let name = head.split_once("[CALL_ID]").map_or(head, |(name, _id)| name);
    Ok((name.trim().to_owned(), object(cursor)?))
}

fn gemma(cursor: &mut Cursor) -> ParseResult<Call> {
    cursor.expect("call:")?;
    let name = cursor.name_before("{")?;
    let arguments = object(cursor)?;
    cursor.close("<tool_call|>", "<|tool_call>")?;
    Ok((name.to_owned(), arguments))
}

fn lfm(cursor: &mut Cursor, is_constrained: bool) -> ParseResult<Vec<Call>> {
    let mut ahead = *cursor;
    ahead.eat("[")?;
    // These models write JSON instead of Python if the prompt asks for it.
    let calls = if ahead.peek("{")? {
        json_calls(cursor)?
    } else {
        cursor.expect("[")?;
        cursor.list("]", |cursor| python_call(cursor, is_constrained))?
    };
    cursor.close("<|tool_call_end|>", "<|tool_call_start|>")?;
    Ok(calls)
}

/// Reads `name(key=value, …)`.
fn python_call(cursor: &mut Cursor, is_constrained: bool) -> ParseResult<Call> {
    let name = cursor.name_until("(")?;
    let arguments = cursor.list(")", |cursor| python_argument(cursor, is_constrained))?;
    Ok((name.to_owned(), Map::from_iter(arguments)))
}

fn python_argument(cursor: &mut Cursor, is_constrained: bool) -> ParseResult<(String, Value)> {
    let key = cursor.name_until("=")?;
    // The search for `=` ran over an argument that has no name.
    if key.contains(',') {
        return Err(ParseError::Malformed);
    }
    cursor.skip_space();
    let mut ahead = *cursor;
    let value = match ahead.char()? {
        quote @ ('"' | '\'') if !is_constrained => {
            *cursor = ahead;
            literal::quoted(cursor, quote, ends_python_argument)?.into()
        }
        _ => literal::value(cursor)?,
    };
    Ok((key.to_owned(), value))
}

/// LFM's templates do not escape quotes, so only what follows a quote tells whether it ends the string.
fn ends_python_argument(mut next: Cursor) -> ParseResult<bool> {
    if next.eat(")")? {
        return Ok(next.eat("]")? || (next.eat(",")? && is_named(next, "(")?));
    }
    Ok(next.eat(",")? && (is_named(next, "=")? || (next.eat(")")? && next.eat("]")?)))
}

/// Whether a word and then `sign` come next.
fn is_named(mut cursor: Cursor, sign: &str) -> ParseResult<bool> {
    match cursor.word() {
        Ok(_) => cursor.eat(sign),
        Err(ParseError::Malformed) => Ok(false),
        Err(ParseError::NeedsMore) => Err(ParseError::NeedsMore),
    }
}
