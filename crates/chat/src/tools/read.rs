//! Reads calls in each form.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Read, Stuck};
use super::schema::Parameter;
use super::{Form, Tool, literal};

/// A function's name and arguments.
type Call = (String, Map<String, Value>);

/// The tools that one reply may call, and how.
#[derive(Clone, Debug)]
pub(crate) struct Toolset {
    pub form: Form,
    pub tools: Vec<Tool>,
    pub is_parallel: bool,
    /// Whether a grammar holds the calls to their schemas.
    pub is_constrained: bool,
}

impl Toolset {
    /// The calls at the start of `text`, which begins with `opener`, and how many bytes they take.
    pub fn read(&self, text: &str, opener: &str, is_whole: bool) -> Read<(Vec<Call>, usize)> {
        let body = if opener == "{" { text } else { &text[opener.len()..] };
        let cursor = &mut Cursor { rest: body, is_whole };
        let calls = match self.form {
            Form::Hermes => {
                let calls = json_calls(cursor)?;
                cursor.close("</tool_call>")?;
                calls
            }
            Form::Qwen => self.qwen(cursor)?,
            Form::MiniCpm => vec![self.minicpm(cursor)?],
            Form::Llama => {
                // Nothing marks a call, so other JSON must stay an answer.
                let calls = json_calls(cursor)?;
                calls
                    .iter()
                    .all(|(name, _)| self.tool(name).is_some())
                    .then_some(calls)
                    .ok_or(Stuck::Malformed)?
            }
            Form::Mistral { .. } => vec![mistral(cursor)?],
            Form::MistralList | Form::Granite => json_calls(cursor)?,
            Form::Gemma => vec![gemma(cursor)?],
            Form::Lfm => lfm(cursor, self.is_constrained)?,
        };
        (!calls.is_empty()).then_some((calls, text.len() - cursor.rest.len())).ok_or(Stuck::Malformed)
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name() == name)
    }

    /// The value of an argument that was written between tags.
    fn argument(&self, function: &str, key: &str, text: &str) -> Value {
        let root = self.tool(function).and_then(Tool::parameters).unwrap_or(&Value::Null);
        let parameter = Parameter::of(root, key);
        let is_json = self.is_constrained && parameter.bare().is_none();
        is_json.then(|| literal::parse(text)).flatten().unwrap_or_else(|| parameter.convert(text))
    }

    fn qwen(&self, cursor: &mut Cursor) -> Read<Vec<Call>> {
        let mut calls = Vec::new();
        while cursor.eat("<function=")? {
            let (name, mut arguments) = (cursor.until(">")?.trim(), Map::new());
            while cursor.eat("<parameter=")? {
                let key = cursor.until(">")?;
                let follows = |mut next: Cursor| Ok(next.eat("<parameter=")? || next.eat("</function>")?);
                let text = cursor.until_followed("</parameter>", follows)?;
                // One newline on each side is the form's own.
                let text = text.strip_prefix('\n').unwrap_or(text);
                let text = text.strip_suffix('\n').unwrap_or(text);
                arguments.insert(key.to_owned(), self.argument(name, key, text));
            }
            cursor.expect("</function>")?;
            calls.push((name.to_owned(), arguments));
        }
        cursor.close("</tool_call>")?;
        Ok(calls)
    }

    fn minicpm(&self, cursor: &mut Cursor) -> Read<Call> {
        cursor.expect("name=\"")?;
        let (name, mut arguments) = (cursor.until("\">")?, Map::new());
        while cursor.eat("<param")? {
            cursor.expect("name=\"")?;
            let key = cursor.until("\">")?;
            let follows = |mut next: Cursor| Ok(next.eat("<param")? || next.eat("</function>")?);
            let text = if cursor.eat_here("<![CDATA[")? {
                let text =
                    cursor.until_followed("]]>", |mut next| Ok(next.eat("</param>")? && follows(next)?))?;
                cursor.expect("</param>")?;
                text
            } else {
                cursor.until_followed("</param>", follows)?
            };
            arguments.insert(key.to_owned(), self.argument(name, key, text));
        }
        cursor.expect("</function>")?;
        Ok((name.to_owned(), arguments))
    }
}

/// One call as a JSON object, or a list of them.
fn json_calls(cursor: &mut Cursor) -> Read<Vec<Call>> {
    let call = |call: &Value| {
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(text)) => serde_json::from_str(text).ok()?,
            Some(arguments) => arguments.as_object()?.clone(),
        };
        Some((call["name"].as_str()?.to_owned(), arguments))
    };
    let calls = match literal::value(cursor)? {
        Value::Array(calls) => calls,
        single => vec![single],
    };
    calls.iter().map(call).collect::<Option<_>>().ok_or(Stuck::Malformed)
}

fn object(cursor: &mut Cursor) -> Read<Map<String, Value>> {
    match literal::value(cursor)? {
        Value::Object(arguments) => Ok(arguments),
        _ => Err(Stuck::Malformed),
    }
}

fn mistral(cursor: &mut Cursor) -> Read<Call> {
    let name = cursor.until("[ARGS]")?;
    let name = name.split_once("[CALL_ID]").map_or(name, |(name, _id)| name);
    Ok((name.trim().to_owned(), object(cursor)?))
}

fn gemma(cursor: &mut Cursor) -> Read<Call> {
    cursor.expect("call:")?;
    let named = cursor.rest;
    let name = cursor.until("{")?;
    cursor.rest = &named[name.len()..];
    let arguments = object(cursor)?;
    cursor.close("<tool_call|>")?;
    Ok((name.trim().to_owned(), arguments))
}

fn lfm(cursor: &mut Cursor, is_constrained: bool) -> Read<Vec<Call>> {
    // The templates do not escape quotes, so only what follows one tells whether it ends the string.
    let ends_argument = |mut next: Cursor| {
        if next.eat(")")? {
            return Ok(next.eat("]")? || (next.eat(",")? && is_named(next, "(")?));
        }
        Ok(next.eat(",")? && (is_named(next, "=")? || (next.eat(")")? && next.eat("]")?)))
    };
    let argument = |cursor: &mut Cursor| {
        let key = cursor.until("=")?.trim().to_owned();
        let mut ahead = Cursor { rest: cursor.rest.trim_start(), ..*cursor };
        let value = match ahead.char()? {
            quote @ ('"' | '\'') if !is_constrained => {
                *cursor = ahead;
                literal::quoted(cursor, quote, ends_argument)?.into()
            }
            _ => literal::value(cursor)?,
        };
        Ok((key, value))
    };
    let call = |cursor: &mut Cursor| {
        let name = cursor.until("(")?.trim().to_owned();
        Ok((name, Map::from_iter(cursor.list(")", argument)?)))
    };
    let mut ahead = *cursor;
    // Told to, these models write JSON instead.
    let calls = if ahead.eat("{")? || (ahead.eat("[")? && ahead.eat("{")?) {
        json_calls(cursor)?
    } else {
        cursor.expect("[")?;
        cursor.list("]", call)?
    };
    cursor.close("<|tool_call_end|>")?;
    Ok(calls)
}

/// Whether a word and then `sign` come next.
fn is_named(mut cursor: Cursor, sign: &str) -> Read<bool> {
    match cursor.word() {
        Err(Stuck::Malformed) => Ok(false),
        word => word.and_then(|_| cursor.eat(sign)),
    }
}
