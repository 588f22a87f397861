//! OpenAI's Responses API.
//!
//! The server stores no response or conversation, so every request lists all its items. This module
//! translates to and from [`protocol`](crate::protocol), which does the work. Sampling fields and error bodies
//! are those of [`openai`].

mod encoder;
mod input;
mod item;
mod output;
mod recent_items;
mod request;
mod tools;

use serde_json::{Value, json};

use self::encoder::ResponseEncoder;
use self::output::Output;
use crate::openai;
use crate::protocol::{ApiError, Framing, Handler, Job, JsonRequest, Protocol, Route, ServedModel};

/// The table with which a server serves the Responses API.
pub static PROTOCOL: Protocol = Protocol {
    routes: &[
        Route { path: "/v1/responses", handler: Handler::CheckedPost(check, create) },
        Route { path: "/v1/responses/input_tokens", handler: Handler::Post(count_input_tokens) },
    ],
    route_hint: "the Responses API has only POST /v1/responses and /v1/responses/input_tokens",
    framing: Framing { frame, end: "", ..openai::PROTOCOL.framing },
    ..openai::PROTOCOL
};

fn check(_model: &str, body: Value) -> Result<Option<Value>, ApiError> {
    request::read(body).map(|_| None)
}

fn create(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let request = request::read(body)?;
    let encoder = ResponseEncoder::new(
        served,
        request.echoed_fields,
        Output::new(request.tool_names, request.keeps_items),
    );
    let prepared = served.prepare(request.completion, Box::new(encoder))?;
    Ok(Job::Generate(Box::new(prepared)))
}

/// A count from the wrong model would go unnoticed, so this route checks the model's name.
fn count_input_tokens(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    served.check_name(body["model"].as_str())?;
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&[])?;
    let (chat, _) = request::read_conversation(&mut json)?;
    let count = served.tokenize_chat(&chat)?.len();
    Ok(Job::Respond(json!({"object": "response.input_tokens", "input_tokens": count})))
}

/// Writes a server-sent event that is named after the chunk's `type`. The only chunk without a type is the
/// error body of a stream that fails. It is left out, because the encoder has reported that error in events.
fn frame(chunk: &Value) -> String {
    match chunk["type"].as_str() {
        Some(kind) => format!("event: {kind}\ndata: {chunk}\n\n"),
        None => String::new(),
    }
}
