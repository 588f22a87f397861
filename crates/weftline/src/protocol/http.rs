//! The table with which a protocol tells an HTTP server how to serve it. No HTTP library is needed to write one.

use std::time::Duration;

use futures_lite::future::Boxed;
use serde_json::Value;

use super::{Abilities, ApiError, ListedModel, Prepared, ServedModel};
use crate::gguf::Metadata;

/// Everything that a server knows of one wire protocol.
#[derive(Debug)]
pub struct Protocol {
    /// The protocol's routes. No two protocols of one server may have the same path.
    pub routes: &'static [Route],
    /// Tells a client that asked for an unknown path where the protocol's routes are.
    pub route_hint: &'static str,
    /// The header in which clients send the API key. Every route also accepts the key as a bearer token.
    pub key_header: &'static str,
    /// What comes before the key in that header, in any case of letters.
    pub key_prefix: &'static str,
    /// Writes the body of an error response, which is also the last chunk of a stream that fails.
    pub error_body: fn(&ApiError) -> Value,
    /// How the chunks of a stream are sent.
    pub framing: Framing,
}

/// A path, and what answers requests for it.
#[derive(Debug)]
pub struct Route {
    /// The path, such as `/v1/models`.
    pub path: &'static str,
    /// The HTTP method, and the function that answers.
    pub handler: Handler,
}

/// The function that answers a route.
#[derive(Clone, Copy, Debug)]
pub enum Handler {
    /// Answers `GET` from the list of models.
    Get(fn(&[ListedModel]) -> Value),
    /// Answers `GET` for the path followed by a slash and a model's name. The server checks that name.
    GetNamedModel(fn(&ListedModel) -> Value),
    /// Answers `GET` from the model that the query's `model` names. The function must not keep its thread busy.
    GetFromModel(fn(&ServedModel) -> Value),
    /// Answers `POST` with a JSON body, whose `model` selects the model. The server loads that model, and calls
    /// the function on a thread that may be kept busy. A server with one model gives it whatever the name, so a
    /// route that is not for generation calls [`ServedModel::check_name`].
    Post(fn(&ServedModel, Value) -> Result<Job, ApiError>),
    /// Like [`Post`](Self::Post), but a model that is not loaded is loaded only for a request that needs it.
    CheckedPost(CheckBeforeLoad, fn(&ServedModel, Value) -> Result<Job, ApiError>),
    /// Answers `POST` from the header of the model that the body's `model` names, without loading the model.
    /// The metadata is empty for a model that has no [path](ListedModel::path).
    PostAboutModel(fn(&ListedModel, &Metadata, Abilities) -> Value),
    /// Answers `GET` and `HEAD` with a fixed text, such as a web page. It needs no API key.
    Static {
        /// The media type of the text.
        content_type: &'static str,
        /// The text.
        body: &'static str,
    },
}

/// Gets the name of a model that is not loaded, and the body of a request for it. It refuses a request of the wrong
/// shape, and returns the response to one that needs no model. With `None`, the server loads the model.
pub type CheckBeforeLoad = fn(&str, Value) -> Result<Option<Value>, ApiError>;

/// What a server still has to do once a [`Handler::Post`] has read a request.
pub enum Job {
    /// Send this response.
    Respond(Value),
    /// Set how long the model stays loaded once it is idle, and do `job`.
    KeepAlive {
        /// With zero, the model is unloaded when its open requests have ended. A server that never unloads idle
        /// models ignores any other time.
        idle_timeout: Duration,
        /// The rest of the work.
        job: Box<Job>,
    },
    /// Start this completion, and send its chunks or its whole response.
    Generate(Box<Prepared>),
    /// Await this response. The future's first poll may keep its thread busy with tokenizing.
    Await(Boxed<Result<Evaluated, ApiError>>),
}

/// The outcome of a request that evaluates prompts and generates nothing, such as one for embeddings.
#[derive(Debug)]
pub struct Evaluated {
    /// The response to send.
    pub response: Value,
    /// The tokens of all prompts, for the server's log.
    pub prompt_tokens: u64,
}

/// How the chunks of a stream become the bytes of a response, such as server-sent events or JSON lines.
#[derive(Debug)]
pub struct Framing {
    /// The media type of the response.
    pub content_type: &'static str,
    /// Writes one chunk, with its delimiters.
    pub frame: fn(&Value) -> String,
    /// The text that follows the last chunk.
    pub end: &'static str,
    /// Text that clients skip, which is sent during a long wait so that proxies keep the connection open.
    /// It is empty if the format has no such text.
    pub keep_alive: &'static str,
}
