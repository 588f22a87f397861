//! OpenAI's API as JSON in and JSON out, shared by the server and the npm package.
//!
//! This module holds all of that API's JSON. It translates to and from [`protocol`](crate::protocol), which
//! does the work.

#[cfg(feature = "decide")]
mod embeddings;
#[cfg(not(target_family = "wasm"))]
mod http;
mod messages;
mod request;
mod response;
mod sampling;
mod tokenize;
mod unread;

use serde_json::Value;

#[cfg(not(target_family = "wasm"))]
pub use self::http::PROTOCOL;
pub use self::request::{read_chat, read_completion};
use self::response::ResponseEncoder;
pub use self::response::error_body;
pub use crate::protocol::{ApiError, Completion};
use crate::protocol::{CompletionRequest, Prepared, ServedModel};
use crate::{Model, Snapshot};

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
    served: ServedModel,
}

impl OpenAi {
    /// Responses give `name` as their model, whichever model the request named.
    pub fn new(model: Model, name: impl Into<String>) -> Self {
        Self { served: ServedModel::new(model, name) }
    }

    /// Makes every reply continue from `snapshot`, as [`Request::snapshot`](crate::Request::snapshot) does.
    #[must_use]
    pub fn snapshot(self, snapshot: &Snapshot) -> Self {
        Self { served: self.served.with_snapshot(snapshot) }
    }

    /// The model that answers.
    pub fn model(&self) -> &Model {
        self.served.model()
    }

    /// The name that responses give the model.
    pub fn name(&self) -> &str {
        self.served.name()
    }

    /// Starts a request to `/chat/completions`.
    pub fn chat(&self, body: Value) -> Result<Completion, ApiError> {
        prepare(&self.served, read_chat(body)?)?.start()
    }

    /// Starts a request to `/completions`.
    pub fn complete(&self, body: Value) -> Result<Completion, ApiError> {
        prepare(&self.served, read_completion(body)?)?.start()
    }

    /// Answers a request to `/embeddings`, which may also have the fields `pooling` and `normalize`.
    #[cfg(feature = "decide")]
    pub async fn embed(&self, body: Value) -> Result<Value, ApiError> {
        embeddings::read(body)?.answer(&self.served).await
    }

    /// Answers a request to `/tokenize` with the ids of its `prompt`, or with those that its `messages` would
    /// give the model.
    pub fn tokenize(&self, body: Value) -> Result<Value, ApiError> {
        tokenize::answer(&self.served, body)
    }
}

fn prepare(served: &ServedModel, request: CompletionRequest) -> Result<Prepared, ApiError> {
    let encoder = ResponseEncoder::new(&request, served.name());
    served.prepare(request, Box::new(encoder))
}
