//! The routes. A new one is a line in [`router`] and a handler like [`tokenize`]; the guard, the limits and
//! the shape of errors then apply to it.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Method, Uri};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use futures_lite::{StreamExt, stream};
use serde_json::{Value, json};
use weftline::openai::{ApiError, Completion};

use crate::app::App;
use crate::failure::Failure;
use crate::json::Json;
use crate::{decisions, guard, metrics};

type Shared = State<Arc<App>>;

pub(crate) fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(complete))
        .route("/v1/embeddings", post(decisions::embed))
        .route("/v1/systemone", post(decisions::ask))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post(tokenize))
        .route("/health", get(health))
        .route("/metrics", get(metrics::report))
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(app.clone(), guard::admit))
        .layer(middleware::map_response_with_state(app.clone(), metrics::count))
        .with_state(app)
}

async fn chat(State(app): Shared, Json(body): Json) -> Result<Response, Failure> {
    send(app.prepare(|api| api.chat(body)).await?).await
}

async fn complete(State(app): Shared, Json(body): Json) -> Result<Response, Failure> {
    send(app.prepare(|api| api.complete(body)).await?).await
}

/// When the client leaves, this future or the stream is dropped, and that cancels the completion.
async fn send(completion: Completion) -> Result<Response, Failure> {
    if !completion.is_stream() {
        return Ok(Json(completion.response().await?).into_response());
    }
    let chunks = completion.map(|chunk| chunk.unwrap_or_else(|error| error.to_json()).to_string());
    let lines = chunks.chain(stream::once("[DONE]".to_owned()));
    let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

async fn tokenize(State(app): Shared, Json(body): Json) -> Result<Json, Failure> {
    app.prepare(|api| api.tokenize(body)).await.map(Json)
}

async fn models(State(app): Shared) -> Json {
    Json(json!({"object": "list", "data": [description(&app)], "models": [decisions::listing(&app)]}))
}

async fn model(
    State(app): Shared,
    uri: Uri,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json, Failure> {
    let unreadable = |_| ApiError::invalid("model", format!("{} is not UTF-8 once decoded", uri.path()));
    let Path(name) = name.map_err(unreadable)?;
    if name != app.api.name() {
        let message = format!("there is no model `{name}`; this server has `{}`", app.api.name());
        return Err(ApiError::new(404, "model_not_found", message).into());
    }
    Ok(Json(description(&app)))
}

fn description(app: &App) -> Value {
    let (name, context) = (app.api.name(), app.api.model().context());
    json!({"id": name, "object": "model", "created": app.started, "owned_by": "weftline", "max_model_len": context})
}

async fn health(State(app): Shared) -> Result<Json, Failure> {
    app.api.model().health()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn not_found(uri: Uri) -> Failure {
    ApiError::new(404, "not_found", format!("there is no route {}; OpenAI's are under /v1", uri.path()))
        .into()
}

async fn wrong_method(method: Method, uri: Uri) -> Failure {
    ApiError::new(405, "method_not_allowed", format!("{} does not take {method}", uri.path())).into()
}
