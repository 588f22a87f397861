//! Ollama's API, under `/api`.
//!
//! This module holds all of that API's JSON. It translates to and from [`protocol`](crate::protocol), which
//! does the work. Streams are newline-delimited JSON (NDJSON).

mod chat;
mod context;
#[cfg(feature = "decide")]
mod embed;
mod encoder;
mod generate;
mod keep_alive;
mod models;
mod request;

use serde_json::json;

use crate::protocol::{Framing, Handler, Protocol, Route};

/// The release of Ollama whose API this is. Clients choose their features by it, so it is not Weftline's version.
const API_VERSION: &str = "0.14.0";

/// The table with which a server serves Ollama's API.
pub static PROTOCOL: Protocol = Protocol {
    routes: &[
        Route { path: "/api/chat", handler: Handler::CheckedPost(chat::check, chat::answer) },
        Route { path: "/api/generate", handler: Handler::CheckedPost(generate::check, generate::answer) },
        #[cfg(feature = "decide")]
        Route { path: "/api/embed", handler: Handler::CheckedPost(embed::check_batch, embed::answer_batch) },
        #[cfg(feature = "decide")]
        Route {
            path: "/api/embeddings",
            handler: Handler::CheckedPost(embed::check_single, embed::answer_single),
        },
        Route { path: "/api/tags", handler: Handler::Get(models::list) },
        Route { path: "/api/ps", handler: Handler::Get(models::list_loaded) },
        Route { path: "/api/show", handler: Handler::PostAboutModel(models::show) },
        Route { path: "/api/version", handler: Handler::Get(|_| json!({"version": API_VERSION})) },
    ],
    route_hint: "this server does not pull, push, create, copy or delete models. \
        To add a model, give it to `weftline serve`; /api/tags lists those that it has",
    key_header: "Authorization",
    key_prefix: "Bearer ",
    error_body: |error| json!({"error": error.message}),
    framing: Framing {
        content_type: "application/x-ndjson",
        frame: |chunk| format!("{chunk}\n"),
        end: "",
        // Ollama's clients parse every line, even an empty one.
        keep_alive: "",
    },
};
