//! The layer between wire protocols, such as [`openai`](crate::openai), and the model.
//!
//! This layer knows no protocol's JSON. A completion passes through it in four steps:
//!
//! 1. The protocol reads its request, with [`JsonRequest`], into a [`CompletionRequest`]. It ends with
//!    [`JsonRequest::ignore_unread`], which is the one rule for unknown fields.
//! 2. [`ServedModel::prepare`] checks the request's limits, renders the chat template and tokenizes.
//! 3. [`Prepared::start`] compiles the grammar and starts the replies, which give [`CompletionEvent`]s.
//! 4. The protocol's [`Encoder`] writes those events as chunks, or the finished choices as one response.
//!
//! A protocol also lists its HTTP routes, its error body and its stream framing in a `Protocol` table, which
//! is all that the server knows of it. To add a protocol, write one module like `openai`, and add its table
//! to the server's `PROTOCOLS`.

mod billing_header;
mod completion;
mod error;
mod event;
mod event_stream;
#[cfg(not(target_family = "wasm"))]
mod http;
mod json_request;
#[cfg(not(target_family = "wasm"))]
mod listed_model;
mod log_probs;
mod prepared;
mod prompt_scores;
mod reasoning;
mod request;
mod sampling;
mod served_model;
mod surrogates;
mod unread;

pub use self::completion::{Completion, Encoder, FinishedChoice};
pub use self::error::ApiError;
pub use self::event::{CompletionEvent, FinishReason, LogProb, TokenLogProbs, TotalUsage};
#[cfg(not(target_family = "wasm"))]
pub use self::http::{CheckBeforeLoad, Evaluated, Framing, Handler, Job, Protocol, Route};
pub use self::json_request::JsonRequest;
#[cfg(not(target_family = "wasm"))]
pub use self::listed_model::{Abilities, ListedModel, Residency};
pub use self::prepared::Prepared;
pub use self::reasoning::set_reasoning_effort;
pub use self::request::{
    CompletionInput, CompletionRequest, ContextFile, MAX_CHOICES, MAX_TOP_LOG_PROBS, TextOrIds,
};
pub use self::sampling::SamplingOverrides;
pub use self::served_model::ServedModel;
pub use self::surrogates::replace_lone_surrogates;
