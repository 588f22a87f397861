//! A Jinja environment that behaves like the one in transformers, and bounds what a template can do.

mod compile;
mod cost;
mod guard;
mod json;
mod namespace;
mod source;
mod text;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Zoned;
use minijinja::machinery;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, Output, State, Value};
use serde_json::Map;

use self::compile::Code;
use crate::{Error, Result};

/// What a template sees of a request.
type Variables = Map<String, serde_json::Value>;

const NAME: &str = "chat template";

/// The most instructions that one rendering may take. Creating 64 bytes of text counts as one.
const FUEL: u64 = 4_000_000;
/// A long conversation gets more steps, because some templates scan all earlier messages for each message.
const FUEL_PER_MESSAGE: u64 = 8_000;
const MAX_FUEL: u64 = 20_000_000;
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// A prompt may be this long, plus [`MAX_GROWTH`] times the request's JSON.
const FREE_BYTES: usize = 1 << 20;
const MAX_GROWTH: usize = 8;
/// All the [`Reruns`] of a prompt may take this many times the steps that one rendering may.
const MAX_RERUNS: u64 = 64;
/// The steps that compiling one byte of source counts as.
const STEPS_PER_SOURCE_BYTE: u64 = 16;
const MAX_DATE_FORMAT_BYTES: usize = 256;

/// A compiled template and its source.
#[derive(Debug)]
pub(crate) struct Program {
    source: String,
    code: Code,
}

/// What a template sees besides the request.
#[derive(Clone, Debug)]
pub(crate) struct Globals {
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    pub now: Zoned,
}

/// Marks the error of `raise_exception` on its way through the interpreter.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl Program {
    pub fn compile(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Limit { what: "has", bytes: source.len(), limit: MAX_SOURCE_BYTES });
        }
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let code = Code::compile(&source).map_err(syntax_error)?;
        Ok(Self { source, code })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The byte ranges of the string literals in the source.
    pub fn literals(&self) -> Result<Vec<Range<usize>>> {
        source::literals(&self.source).map_err(syntax_error)
    }

    /// Renders the template, and returns the text and the number of steps that it took.
    pub fn render(&self, variables: &Variables, globals: &Globals) -> Result<(String, u64)> {
        let fuel = fuel(variables);
        let (text, steps) =
            run(&self.code, context(variables, globals), fuel).map_err(|error| explain(error, fuel))?;
        if text.len() > FREE_BYTES {
            let limit = FREE_BYTES + MAX_GROWTH * serde_json::json!(variables).to_string().len();
            if text.len() > limit {
                return Err(Error::Limit { what: "printed", bytes: text.len(), limit });
            }
        }
        Ok((text, steps))
    }
}

/// Further renderings of a template or of edited copies of it, which share one budget of steps.
pub(crate) struct Reruns {
    context: Value,
    fuel: u64,
    supply: Cell<u64>,
}

impl Reruns {
    /// `steps` is what the first rendering took. Each rerun gets more, because its characters may be wider.
    pub fn new(variables: &Variables, globals: &Globals, steps: u64) -> Self {
        let limit = fuel(variables);
        let fuel = limit.min(4 * steps + 100_000);
        Self { context: context(variables, globals), fuel, supply: Cell::new(MAX_RERUNS * limit) }
    }

    /// Renders the template as it is.
    pub fn render(&self, program: &Program) -> Option<String> {
        self.run(&program.code)
    }

    /// Compiles and renders an edited copy of the template's source.
    pub fn render_edited(&self, source: &str) -> Option<String> {
        let compile_steps = STEPS_PER_SOURCE_BYTE * source.len() as u64;
        self.supply.set(self.supply.get().checked_sub(compile_steps)?);
        self.run(&Code::compile(source).ok()?)
    }

    fn run(&self, code: &Code) -> Option<String> {
        let outcome = run(code, self.context.clone(), self.fuel).ok();
        let steps = outcome.as_ref().map_or(self.fuel, |&(_, steps)| steps);
        self.supply.set(self.supply.get().saturating_sub(steps));
        outcome.map(|(text, _)| text)
    }
}

fn fuel(variables: &Variables) -> u64 {
    let messages = variables.get("messages").and_then(|it| it.as_array()).map_or(0, Vec::len);
    (FUEL_PER_MESSAGE * messages as u64).clamp(FUEL, MAX_FUEL)
}

/// The text that `code` prints, and the steps that it took.
fn run(code: &Code, context: Value, fuel: u64) -> Result<(String, u64), minijinja::Error> {
    let environment = environment(fuel);
    let blocks = BTreeMap::new();
    let mut text = String::new();
    let steps = {
        let mut out = machinery::make_string_output(&mut text);
        let (_, state) =
            machinery::eval(&environment, code.instructions(), context, &blocks, &mut out, AutoEscape::None)?;
        state.fuel_levels().map_or(0, |(used, _)| used)
    };
    Ok((text, steps))
}

fn context(variables: &Variables, globals: &Globals) -> Value {
    let now = globals.now.clone();
    let strftime_now = Value::from_function(move |format: &str| {
        if format.len() > MAX_DATE_FORMAT_BYTES {
            return Err(invalid(format!("strftime_now: a format has at most {MAX_DATE_FORMAT_BYTES} bytes")));
        }
        jiff::fmt::strtime::format(format, &now).map_err(|error| invalid(format!("strftime_now: {error}")))
    });
    let tokens = [("bos_token", &globals.bos_token), ("eos_token", &globals.eos_token)];
    let tokens = tokens.into_iter().filter_map(|(name, token)| Some((name, Value::from(token.as_deref()?))));
    let variables = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
    Value::from_pairs(variables.chain(tokens).chain([("strftime_now", strftime_now)]))
}

fn environment<'source>(fuel: u64) -> Environment<'source> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(fuel));
    guard::install(&mut environment);
    environment.add_function("namespace", namespace::new);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", |message: Value| -> Result<Value, _> {
        Err(invalid("refused".to_owned()).with_source(Raised(text::string(&message))))
    });

    // These replace minijinja's built-ins, whose results differ from Python's.
    for name in ["iterable", "sequence"] {
        environment.add_test(name, |value: &Value| {
            use ValueKind::{Iterable, Map, Seq, String, Undefined};
            matches!(value.kind(), Seq | Iterable | Map | String | Undefined)
        });
    }
    environment.add_filter("string", text::string);
    environment.add_filter("indent", text::indent);
    environment.set_formatter(print);
    environment
}

/// Prints a value as Python does, and counts the output towards the rendering's memory limit.
fn print(out: &mut Output, state: &mut State, value: &Value) -> Result<(), minijinja::Error> {
    /// The longest HTML escape of one byte.
    const ESCAPE_BYTES: usize = 6;
    /// More than `None`, a boolean or the name of a function prints.
    const OTHER_BYTES: usize = 64;

    if matches!(value.kind(), ValueKind::Number | ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        cost::read(state, value)?;
        let text = text::string(value);
        cost::allocate(state, text.len())?;
        return Ok(out.write_str(&text)?);
    }
    let growth = if matches!(state.auto_escape(), AutoEscape::None) { 1 } else { ESCAPE_BYTES };
    cost::allocate(state, growth * value.as_str().map_or(OTHER_BYTES, str::len))?;
    minijinja::escape_formatter(out, state, value)
}

fn syntax_error(error: minijinja::Error) -> Error {
    Error::Syntax(error.to_string())
}

fn invalid(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

fn explain(error: minijinja::Error, fuel: u64) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    for cause in causes {
        if let Some(Raised(message)) = cause.downcast_ref() {
            return Error::Refused(message.clone());
        }
        if cause.downcast_ref().is_some_and(|cause: &minijinja::Error| cause.kind() == ErrorKind::OutOfFuel) {
            return Error::TooMuchWork(fuel);
        }
    }
    Error::Render(error.to_string())
}
