//! OpenAI's API as JSON in and JSON out, for a server or a browser to wrap.

mod completion;
mod errors;

use serde_json::{Value, json};
pub use weftline_chat::openai::ApiError;
use weftline_chat::openai::{Fields, Input as Asked, Request, TextOrIds};

pub use self::completion::Completion;
use crate::input::Input;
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
        self.start(Request::chat(body)?)
    }

    /// Starts a request to `/completions`.
    pub fn complete(&self, body: Value) -> Result<Completion, ApiError> {
        self.start(Request::completion(body)?)
    }

    /// The ids of a `prompt`, or those that a chat request with `messages` would give the model.
    pub fn tokenize(&self, body: Value) -> Result<Value, ApiError> {
        let ids = if body.get("messages").is_some() {
            let inputs = inputs(&Request::chat(body)?.input).into_iter();
            let resolved = inputs.map(|input| Ok(input.resolve(&self.model, None)?.prompt.ids().to_vec()));
            resolved.collect::<Result<Vec<_>, ApiError>>()?.concat()
        } else {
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
            if adds_bos { self.model.tokenizer().with_bos(ids) } else { ids }
        };
        Ok(json!({"count": ids.len(), "max_model_len": self.model.context(), "tokens": ids}))
    }

    fn start(&self, request: Request) -> Result<Completion, ApiError> {
        let mut replies = Vec::new();
        for input in inputs(&request.input) {
            let resolved = input.resolve(&self.model, request.answer.clone())?;
            for index in 0..request.n {
                let mut reply = crate::Request::new(&self.model, Input::Resolved(Box::new(resolved.clone())))
                    .sampling(|settings| request.sampling.apply(settings))
                    .sampling(|settings| settings.seed = settings.seed.wrapping_add(index.into()))
                    .end_tokens(request.stop_token_ids.iter().copied())
                    .ignore_end_tokens(request.ignore_eos);
                reply = self.snapshot.iter().fold(reply, crate::Request::snapshot);
                reply = request.stop.iter().fold(reply, crate::Request::stop);
                reply = request.max_tokens.into_iter().fold(reply, crate::Request::max_tokens);
                replies.push(request.logprobs.into_iter().fold(reply, crate::Request::log_probs));
            }
        }
        match self.model.stream_all(replies) {
            // Trying again would never help.
            Err(Error::Engine(weftline_engine::Error::QueueFull { limit })) if request.choices() > limit => {
                Err(ApiError::invalid(
                    "n",
                    format!("the batch and the queue hold {limit} replies; ask for fewer"),
                ))
            }
            started => Ok(Completion::new(&request, self, started?)),
        }
    }
}

fn inputs(asked: &Asked) -> Vec<Input> {
    let input = |prompt: &TextOrIds| match prompt {
        TextOrIds::Text(text) => Input::Text(text.clone()),
        TextOrIds::Ids(ids) => Input::Ids(ids.clone().into()),
    };
    match asked {
        Asked::Chat(chat) => vec![Input::Chat(chat.clone().into())],
        Asked::Prompts { prompts, .. } => prompts.iter().map(input).collect(),
    }
}
