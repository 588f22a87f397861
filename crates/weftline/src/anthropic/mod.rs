//! Anthropic's Messages API, for the server.
//!
//! This module holds all of that API's JSON. It translates to and from [`protocol`](crate::protocol), which
//! does the work.

mod content;
mod messages;
mod request;
mod response;
mod stream;
mod tools;

use serde_json::{Value, json};

pub use self::request::read_request;
use self::response::MessageWriter;
use self::stream::MessageEncoder;
use crate::protocol::{ApiError, Framing, Handler, Job, Protocol, Route, ServedModel};

/// The table with which a server serves Anthropic's Messages API.
pub static PROTOCOL: Protocol = Protocol {
    routes: &[
        Route { path: "/v1/messages", handler: Handler::CheckedPost(check_message, create_message) },
        Route { path: "/v1/messages/count_tokens", handler: Handler::CheckedPost(check_count, count_tokens) },
    ],
    route_hint: "Anthropic's are /v1/messages and /v1/messages/count_tokens",
    key_header: "x-api-key",
    key_prefix: "",
    error_body: response::error_body,
    framing: Framing {
        content_type: "text/event-stream",
        frame: named_event,
        end: "",
        keep_alive: "event: ping\ndata: {\"type\":\"ping\"}\n\n",
    },
};

fn check_message(_model: &str, body: Value) -> Result<Option<Value>, ApiError> {
    read_request(body).map(|_| None)
}

fn check_count(_model: &str, body: Value) -> Result<Option<Value>, ApiError> {
    request::read_count(body).map(|_| None)
}

fn create_message(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let request = read_request(body)?;
    let encoder = MessageEncoder::new(MessageWriter::new(served, &request));
    let prepared = served.prepare(request, Box::new(encoder))?;
    Ok(Job::Generate(Box::new(prepared)))
}

/// The count must be that of the model which `/v1/messages` uses for the same name, so the name is not checked.
fn count_tokens(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let chat = request::read_count(body)?;
    let ids = served.tokenize_chat(&chat)?;
    Ok(Job::Respond(json!({"input_tokens": ids.len()})))
}

/// A server-sent event whose name is the chunk's `type`. Anthropic's clients skip events without a name.
fn named_event(chunk: &Value) -> String {
    let name = chunk["type"].as_str().unwrap_or_default();
    format!("event: {name}\ndata: {chunk}\n\n")
}
