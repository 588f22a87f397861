//! The routes. A new one is a line in [`router`] and a handler like [`tokenize`]; the guard, the limits and
//! the shape of errors then apply to it.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Method, Uri, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use futures_lite::{StreamExt, stream};
use serde_json::{Value, json};
use weftline::openai::{ApiError, Completion};

use crate::app::App;
use crate::body::Body;
use crate::decisions;
use crate::failure::Failure;
use crate::guard::{self, Guard};
use crate::json::Json;
use crate::metrics;

type Shared = State<Arc<App>>;

pub(crate) fn router(app: Arc<App>, guard: Guard) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(complete))
        .route("/v1/embeddings", post(decisions::embed))
        .route("/v1/systemone", post(decisions::ask))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post(tokenize))
        .route("/health", get(health))
        .route("/metrics", get(report_metrics))
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::admit))
        .layer(middleware::map_response_with_state(app.metrics.clone(), metrics::count_response))
        .with_state(app)
}

async fn chat(State(app): Shared, body: Body) -> Result<Response, Failure> {
    let prepared = app.read(body, |app, body| app.api.prepare_chat(body.json()?)).await?;
    send(app.start(prepared).await?).await
}

async fn complete(State(app): Shared, body: Body) -> Result<Response, Failure> {
    let prepared = app.read(body, |app, body| app.api.prepare_completion(body.json()?)).await?;
    send(app.start(prepared).await?).await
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

async fn tokenize(State(app): Shared, body: Body) -> Result<Json, Failure> {
    let tokens = app.read(body, |app, body| {
        let request = body.json()?;
        app.check_model(request["model"].as_str())?;
        app.api.tokenize(request)
    });
    Ok(Json(tokens.await?))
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
    app.check_model(Some(&name))?;
    Ok(Json(description(&app)))
}

fn description(app: &App) -> Value {
    let name = app.api.name();
    let context = app.api.model().context();
    json!({"id": name, "object": "model", "created": app.started, "owned_by": "weftline", "max_model_len": context})
}

async fn health(State(app): Shared) -> Result<Json, Failure> {
    app.api.model().health()?;
    Ok(Json(json!({"status": "ok"})))
}

async fn report_metrics(State(app): Shared) -> impl IntoResponse {
    let report = app.metrics.report(app.api.name(), &app.api.model().stats(), &app.compiling);
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], report)
}

async fn not_found(uri: Uri) -> Failure {
    ApiError::new(404, "not_found", format!("there is no route {}; OpenAI's are under /v1", uri.path()))
        .into()
}

async fn wrong_method(method: Method, uri: Uri) -> Failure {
    ApiError::new(405, "method_not_allowed", format!("{} does not take {method}", uri.path())).into()
}
