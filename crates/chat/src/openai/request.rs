//! Chat and completion requests.

use serde::Deserialize;
use serde_json::{Value, json};
use weftline_sampling::Grammar;

use super::{ApiError, Fields, Sampling, messages};
use crate::ChatRequest;
use crate::request::THINKING;

/// The most replies to one request: `n` times the number of prompts.
const MAX_CHOICES: u32 = 128;
const MAX_TOP_LOGPROBS: u32 = 20;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;
/// The most entries of `logit_bias` times the number of replies, since each reply has its own copy.
const MAX_BIASES: usize = 1 << 20;
/// The most JSON values in a request. Messages, tools and schemas are copied several times on their way
/// through the template and the grammar compiler, at about 100 bytes a value.
const MAX_VALUES: usize = 250_000;
/// Fields that become compact lists at once and have limits of their own, so [`MAX_VALUES`] leaves them out.
const COMPACT_FIELDS: [&str; 2] = ["prompt", "logit_bias"];
/// OpenAI's default for `/completions`. A chat has none.
const COMPLETION_TOKENS: u32 = 16;
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// A checked request for a chat reply or a completion.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// What to continue.
    pub input: Input,
    /// How many replies each prompt gets.
    pub n: u32,
    /// The most tokens in each.
    pub max_tokens: Option<u32>,
    /// Changes to the model's own settings.
    pub sampling: Sampling,
    /// Texts that end a reply.
    pub stop: Vec<String>,
    /// Tokens that end a reply, beside the model's own.
    pub stop_token_ids: Vec<u32>,
    /// Whether to go on past the model's end tokens.
    pub ignore_eos: bool,
    /// What the answer must follow.
    pub answer: Option<Grammar>,
    /// Asks for log-probabilities, with this many alternatives.
    pub logprobs: Option<u32>,
    /// Whether the reply comes in chunks.
    pub stream: bool,
    /// Whether a last chunk gives the usage.
    pub include_usage: bool,
}

/// What a request continues.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A conversation.
    Chat(ChatRequest),
    /// Prompts with no template.
    Prompts {
        /// At least one.
        prompts: Vec<TextOrIds>,
        /// Whether each reply begins with its prompt.
        echo: bool,
    },
}

/// One prompt of a completion.
#[derive(Clone, Debug, PartialEq)]
pub enum TextOrIds {
    /// Text, in which control tokens may be spelled.
    Text(String),
    /// Exactly these tokens.
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of them")]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl<T> OneOrMany<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::Many(many) => many,
            Self::One(one) => vec![one],
        }
    }
}

impl Request {
    /// Reads the body of a request to `/chat/completions`.
    pub fn chat(body: Value) -> Result<Self, ApiError> {
        let mut fields = Fields::new(body)?;
        fields.limit_values(MAX_VALUES, &COMPACT_FIELDS)?;
        let mut chat = ChatRequest::new(messages::read(&mut fields)?);
        chat.chat_template_kwargs = fields.optional("chat_template_kwargs")?.unwrap_or_default();
        if let Some(enabled) = fields.optional("enable_thinking")?
            && !sets_thinking(&chat)
        {
            chat = chat.thinking(enabled);
        }
        if let Some(effort) = fields.optional::<String>("reasoning_effort")? {
            if !EFFORTS.contains(&effort.as_str()) {
                return Err(ApiError::invalid("reasoning_effort", format!("write one of {EFFORTS:?}")));
            }
            if !sets_thinking(&chat) {
                chat = chat.thinking(effort != "none");
            }
            chat.chat_template_kwargs.entry("reasoning_effort").or_insert(effort.into());
        }
        // False is vLLM's default for a chat. Either way the prompt has the BOS that the model wants.
        fields.optional::<bool>("add_special_tokens")?;
        chat.tools = fields.optional("tools")?.unwrap_or_default();
        chat.tool_choice = fields.optional("tool_choice")?.unwrap_or_default();
        chat.parallel_tool_calls = fields.optional("parallel_tool_calls")?;
        chat.add_generation_prompt = fields.optional("add_generation_prompt")?.unwrap_or(true);

        let logprobs =
            match (fields.optional("logprobs")?, fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
                (Some(true), top) => Some(top.unwrap_or(0)),
                (_, Some(1..)) => {
                    return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
                }
                _ => None,
            };
        Self::read(Input::Chat(chat), logprobs, None, fields)
    }

    /// Reads the body of a request to `/completions`.
    pub fn completion(body: Value) -> Result<Self, ApiError> {
        let mut fields = Fields::new(body)?;
        fields.limit_values(MAX_VALUES, &COMPACT_FIELDS)?;
        let prompts = prompts(fields.required_json("prompt")?)?;
        let echo = fields.optional("echo")?.unwrap_or(false);
        let logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
        if echo && logprobs.is_some() {
            return Err(ApiError::unsupported("echo", " together with `logprobs`; leave one out"));
        }
        Self::read(Input::Prompts { prompts, echo }, logprobs, Some(COMPLETION_TOKENS), fields)
    }

    fn read(
        input: Input,
        logprobs: Option<u32>,
        default_max_tokens: Option<u32>,
        mut fields: Fields,
    ) -> Result<Self, ApiError> {
        let stream_options: StreamOptions = fields.optional("stream_options")?.unwrap_or_default();
        let request = Self {
            input,
            n: fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            max_tokens: max_tokens(&mut fields, default_max_tokens)?,
            sampling: Sampling::read(&mut fields)?,
            stop: fields.optional("stop")?.map(OneOrMany::into_vec).unwrap_or_default(),
            stop_token_ids: fields.optional("stop_token_ids")?.unwrap_or_default(),
            ignore_eos: fields.optional("ignore_eos")?.unwrap_or(false),
            answer: answer(&mut fields)?,
            logprobs,
            stream: fields.optional("stream")?.unwrap_or(false),
            include_usage: stream_options.include_usage == Some(true),
        };
        fields.finish()?;
        request.check_limits()?;
        Ok(request)
    }

    fn check_limits(&self) -> Result<(), ApiError> {
        if self.choices() > MAX_CHOICES as usize {
            return Err(ApiError::invalid(
                "n",
                format!("a request may ask for {MAX_CHOICES} replies in all"),
            ));
        }
        if self.stop.len() > MAX_STOPS || self.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let limit = format!("it may hold {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes");
            return Err(ApiError::invalid("stop", limit));
        }
        if self.stop_token_ids.len() > MAX_STOP_TOKENS {
            return Err(ApiError::invalid("stop_token_ids", format!("it may hold {MAX_STOP_TOKENS} ids")));
        }
        if self.sampling.bias.len() > MAX_BIASES / self.choices() {
            let limit = format!("its entries times the number of replies may be at most {MAX_BIASES}");
            return Err(ApiError::invalid("logit_bias", limit));
        }
        Ok(())
    }

    /// How many replies it asks for in all.
    pub fn choices(&self) -> usize {
        let prompts = if let Input::Prompts { prompts, .. } = &self.input { prompts.len() } else { 1 };
        prompts * self.n as usize
    }
}

fn sets_thinking(chat: &ChatRequest) -> bool {
    THINKING.iter().any(|&name| chat.chat_template_kwargs.contains_key(name))
}

/// The limit on a reply's length under either of its names. As in llama.cpp, -1 means that there is none.
fn max_tokens(fields: &mut Fields, default: Option<u32>) -> Result<Option<u32>, ApiError> {
    let newer = fields.within("max_completion_tokens", -1..=i64::from(u32::MAX))?;
    let older = fields.within("max_tokens", -1..=i64::from(u32::MAX))?;
    Ok(match newer.or(older) {
        Some(count) => u32::try_from(count).ok(),
        None => default,
    })
}

/// Reads a text, a list of token ids, or a list of either. An untagged enum would buffer millions of ids twice.
fn prompts(value: Value) -> Result<Vec<TextOrIds>, ApiError> {
    let prompts = match value {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
        single => vec![single],
    };
    if prompts.is_empty() {
        return Err(ApiError::invalid("prompt", "it is empty; send at least one"));
    }
    if prompts.len() > MAX_CHOICES as usize {
        return Err(ApiError::invalid("prompt", format!("it may hold {MAX_CHOICES} prompts")));
    }
    let malformed = |_| ApiError::invalid("prompt", "it must be a text, token ids, or a list of either");
    let read = |prompt| match prompt {
        Value::String(text) => Ok(TextOrIds::Text(text)),
        ids => serde_json::from_value(ids).map(TextOrIds::Ids).map_err(malformed),
    };
    prompts.into_iter().map(read).collect()
}

/// The one constraint among `response_format` and the fields that other servers have added.
fn answer(fields: &mut Fields) -> Result<Option<Grammar>, ApiError> {
    let format: Value = fields.optional("response_format")?.unwrap_or_else(|| json!({"type": "text"}));
    let schema =
        format["json_schema"].get("schema").or(format.get("schema")).filter(|schema| !schema.is_null());
    let formatted = match (format["type"].as_str(), schema) {
        (Some("text"), _) => None,
        (Some("json_object" | "json_schema"), Some(schema)) => Some(schema.clone()),
        (Some("json_object"), None) => Some(json!({"type": "object"})),
        _ => {
            let forms = "its `type` must be text, json_object, or json_schema with `json_schema.schema`";
            return Err(ApiError::invalid("response_format", forms));
        }
    };
    let given = [
        formatted.map(Grammar::JsonSchema),
        fields.optional("json_schema")?.map(Grammar::JsonSchema),
        fields.optional("regex")?.map(Grammar::Regex),
        fields.optional("grammar")?.map(Grammar::Lark),
    ];
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (answer, None) => Ok(answer),
        _ => Err(ApiError::invalid(
            "response_format",
            "give only one of it, `json_schema`, `regex` and `grammar`",
        )),
    }
}
