//! OpenAI's HTTP routes, its list of models, and its framing of streams as server-sent events (SSE).

use serde_json::{Value, json};

use super::{error_body, prepare, read_chat, read_completion};
use crate::protocol::{ApiError, Framing, Handler, Job, Protocol, Route, ServedModel};

/// The table with which a server serves OpenAI's API.
pub static PROTOCOL: Protocol = Protocol {
    routes: &[
        Route { path: "/v1/chat/completions", handler: Handler::Post(chat) },
        Route { path: "/v1/completions", handler: Handler::Post(complete) },
        #[cfg(feature = "decide")]
        Route { path: "/v1/embeddings", handler: Handler::Post(embed) },
        Route { path: "/v1/models", handler: Handler::Get(list_models) },
        Route { path: "/v1/models", handler: Handler::GetNamedModel(describe_model) },
        Route { path: "/tokenize", handler: Handler::Post(tokenize) },
    ],
    route_hint: "OpenAI's are under /v1",
    key_header: "Authorization",
    key_prefix: "Bearer ",
    error_body,
    framing: Framing {
        content_type: "text/event-stream",
        frame: |chunk| format!("data: {chunk}\n\n"),
        end: "data: [DONE]\n\n",
        keep_alive: ":\n\n",
    },
};

fn chat(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let prepared = prepare(served, read_chat(body)?)?;
    Ok(Job::Generate(Box::new(prepared)))
}

fn complete(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let prepared = prepare(served, read_completion(body)?)?;
    Ok(Job::Generate(Box::new(prepared)))
}

/// Vectors from the wrong model would go unnoticed, so this route checks the model's name.
#[cfg(feature = "decide")]
fn embed(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let request = super::embeddings::read(body)?;
    served.check_name(request.model.as_deref())?;
    let served = served.clone();
    Ok(Job::Await(Box::pin(async move { request.answer(&served).await })))
}

/// Token ids from the wrong model would go unnoticed, so this route checks the model's name.
fn tokenize(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    served.check_name(body["model"].as_str())?;
    super::tokenize::answer(served, body).map(Job::Respond)
}

/// OpenAI's clients read `data`. System One's clients ask for the same path, and read `models`.
fn list_models(served: &ServedModel) -> Value {
    let created = jiff::Timestamp::from_second(served.created() as i64).unwrap_or_default();
    let system_one_entry = json!({
        "name": served.name(),
        "description": "A local model, served by Weftline",
        "release_date": created.strftime("%Y-%m-%d").to_string(),
    });
    json!({"object": "list", "data": [describe_model(served)], "models": [system_one_entry]})
}

fn describe_model(served: &ServedModel) -> Value {
    json!({
        "id": served.name(),
        "object": "model",
        "created": served.created(),
        "owned_by": "weftline",
        "max_model_len": served.model().context(),
    })
}
