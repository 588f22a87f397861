//! OpenAI's API as JSON in and JSON out, for a server or a browser to wrap.

mod completion;
mod errors;
mod log_probs;
mod prepared;

use serde_json::{Value, json};
pub use weftline_chat::openai::ApiError;
use weftline_chat::openai::{Fields, Input, Request};

pub use self::completion::Completion;
pub use self::prepared::Prepared;
use crate::{Error, Markers, Model};

/// Answers OpenAI's requests with one model. Each call checks its whole request before anything runs.
///
/// ```no_run
/// # async fn answer(model: weftline::Model) -> Result<(), weftline::openai::ApiError> {
/// let api = weftline::openai::OpenAi::new(model, "local");
/// let request = serde_json::json!({"messages": [{"role": "user", "content": "Name a river."}]});
/// let response = api.chat(request)?.response().await?;
/// println!("{}", response["choices"][0]["message"]["content"]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct OpenAi {
    model: Model,
    name: String,
    snapshot: Option<crate::Snapshot>,
}

impl OpenAi {
    /// Replies give `name` as their model, whichever the request named.
    pub fn new(model: Model, name: impl Into<String>) -> Self {
        Self { model, name: name.into(), snapshot: None }
    }

    /// Has every reply continue from `snapshot`, as [`Request::snapshot`](crate::Request::snapshot) does.
    #[must_use]
    pub fn snapshot(self, snapshot: &crate::Snapshot) -> Self {
        Self { snapshot: Some(snapshot.clone()), ..self }
    }

    /// The model that answers.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What replies call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Starts a request to `/chat/completions`.
    pub fn chat(&self, body: Value) -> Result<Completion, ApiError> {
        self.prepare_chat(body)?.start()
    }

    /// Starts a request to `/completions`.
    pub fn complete(&self, body: Value) -> Result<Completion, ApiError> {
        self.prepare_completion(body)?.start()
    }

    /// The first half of [`chat`](Self::chat), which leaves the request's grammar to be compiled.
    pub fn prepare_chat(&self, body: Value) -> Result<Prepared, ApiError> {
        self.prepare(Request::chat(body)?)
    }

    /// The first half of [`complete`](Self::complete), which leaves the request's grammar to be compiled.
    pub fn prepare_completion(&self, body: Value) -> Result<Prepared, ApiError> {
        self.prepare(Request::completion(body)?)
    }

    /// The ids of a `prompt`, or those that a chat request with `messages` would give the model.
    pub fn tokenize(&self, body: Value) -> Result<Value, ApiError> {
        let ids = if body.get("messages").is_some() { self.chat_ids(body)? } else { self.text_ids(body)? };
        Ok(json!({"count": ids.len(), "max_model_len": self.model.context(), "tokens": ids}))
    }

    /// They may exceed the context, since clients count tokens to find out whether they do.
    fn chat_ids(&self, body: Value) -> Result<Vec<u32>, ApiError> {
        let Input::Chat(chat) = Request::chat(body)?.input else {
            unreachable!("a chat request holds a conversation");
        };
        let tokenizer = self.model.tokenizer();
        let turn = self.model.template()?.turn(&chat, None, tokenizer).map_err(Error::from)?;
        Ok(turn.prompt.encode(tokenizer).map_err(Error::from)?)
    }

    fn text_ids(&self, body: Value) -> Result<Vec<u32>, ApiError> {
        // Each field has vLLM's name and llama.cpp's.
        let mut fields = Fields::new(body)?;
        let text: String = fields.optional("content")?.map_or_else(|| fields.required("prompt"), Ok)?;
        let adds_bos =
            fields.optional("add_special_tokens")?.or(fields.optional("add_special")?) == Some(true);
        let markers = match fields.optional("parse_special")? {
            Some(true) => Markers::Anywhere,
            _ => Markers::Nowhere,
        };
        fields.finish()?;
        let ids = self.model.tokenizer().encode_with(&text, markers).ids;
        Ok(if adds_bos { self.model.tokenizer().with_bos(ids) } else { ids })
    }

    fn prepare(&self, request: Request) -> Result<Prepared, ApiError> {
        Prepared::new(self.model.clone(), self.name.clone(), self.snapshot.clone(), request)
    }
}
