//! A Jinja environment that behaves like the one in transformers.

mod json;
mod source;
mod text;

use std::ops::Range;

use jiff::Zoned;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use crate::{Error, Result};

const NAME: &str = "chat template";

/// The most instructions that one rendering may take. Creating 64 bytes of text counts as one.
const FUEL: u64 = 4_000_000;
/// Some templates look back over the conversation from every message, so a long one gets more.
const FUEL_PER_MESSAGE: u64 = 8_000;
const MAX_FUEL: u64 = 20_000_000;
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// A prompt may be this long, plus [`MAX_GROWTH`] times the request's JSON.
const FREE_BYTES: usize = 1 << 20;
const MAX_GROWTH: usize = 8;

/// A compiled template.
#[derive(Debug)]
pub(crate) struct Program {
    environment: Environment<'static>,
    source: String,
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
        let source = source::prepare(source).map_err(Error::Syntax)?;
        let syntax_error = |error: minijinja::Error| Error::Syntax(error.to_string());
        let mut environment = environment().map_err(syntax_error)?;
        environment.add_template_owned(NAME, source.clone()).map_err(syntax_error)?;
        Ok(Self { environment, source })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Where the source has string literals.
    pub fn literals(&self) -> Vec<Range<usize>> {
        source::scan(&self.source).literals
    }

    pub fn render(
        &self,
        variables: &serde_json::Map<String, serde_json::Value>,
        globals: &Globals,
    ) -> Result<String> {
        let context = context(variables, globals);
        let text =
            self.run(&context, |environment| environment.get_template(NAME)?.render(context.clone()))?;
        if text.len() > FREE_BYTES {
            let limit = FREE_BYTES + MAX_GROWTH * serde_json::json!(variables).to_string().len();
            if text.len() > limit {
                return Err(Error::Limit { what: "printed", bytes: text.len(), limit });
            }
        }
        Ok(text)
    }

    /// Renders an edited copy of the source.
    pub fn render_edited(&self, source: &str, context: &Value) -> Result<String> {
        self.run(context, |environment| environment.render_named_str(NAME, source, context.clone()))
    }

    fn run(
        &self,
        context: &Value,
        render: impl FnOnce(&Environment) -> Result<String, minijinja::Error>,
    ) -> Result<String> {
        let messages = context.get_attr("messages").ok().and_then(|messages| messages.len()).unwrap_or(0);
        let fuel = (FUEL_PER_MESSAGE * messages as u64).clamp(FUEL, MAX_FUEL);
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel));
        render(&environment).map_err(|error| explain(error, fuel))
    }
}

pub(crate) fn context(variables: &serde_json::Map<String, serde_json::Value>, globals: &Globals) -> Value {
    let now = globals.now.clone();
    let strftime_now = Value::from_function(move |format: &str| {
        jiff::fmt::strtime::format(format, &now).map_err(|error| invalid(format!("strftime_now: {error}")))
    });
    let tokens = [("bos_token", &globals.bos_token), ("eos_token", &globals.eos_token)];
    let tokens = tokens.into_iter().filter_map(|(name, token)| Some((name, Value::from(token.as_deref()?))));
    let variables = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
    Value::from_pairs(variables.chain(tokens).chain([("strftime_now", strftime_now)]))
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", |message: Value| -> Result<Value, _> {
        Err(invalid("refused".to_owned()).with_source(Raised(text::string(&message)?)))
    });

    // Where minijinja's answers differ from Python's.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | Iterable | Map | String | Undefined)
    });
    environment.add_filter("string", text::string);
    environment.add_filter("indent", text::indent);
    environment.set_formatter(|out, state, value| match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
            Ok(out.write_str(&text::string(value)?)?)
        }
        _ => minijinja::escape_formatter(out, state, value),
    });
    Ok(environment)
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
