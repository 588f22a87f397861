//! The handlers that run a protocol's routes, and those of health, metrics and unknown paths.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use weftline::protocol::{ApiError, Job, ServedModel};

use crate::app::RouteState;
use crate::body::RequestBody;
use crate::{metrics, response};

/// The model's name at the end of a path, unless that name is not UTF-8.
pub(crate) type PathName = Result<Path<String>, PathRejection>;

/// A protocol's function that reads the JSON of a request.
type ReadRequest = fn(&ServedModel, Value) -> Result<Job, ApiError>;

/// Runs a protocol's `POST` route. When the client leaves, this future is dropped, which cancels the job.
pub(crate) async fn post(state: RouteState, read: ReadRequest, request: Request) -> Response {
    let outcome = run_job(&state, read, RequestBody::of(request)).await;
    outcome.unwrap_or_else(|error| state.refuse(error))
}

async fn run_job(state: &RouteState, read: ReadRequest, body: RequestBody) -> Result<Response, ApiError> {
    let app = &state.app;
    let body_bytes = body.max_len();
    let job = app.read(body, move |served, body| read(served, body.json()?)).await?;
    let answer = match job {
        Job::Respond(answer) => answer,
        Job::Await(future) => app.reading.drive(body_bytes, future).await?,
        Job::Generate(prepared) => {
            let completion = app.start(*prepared).await?;
            if completion.is_stream() {
                return Ok(response::chunks(state.protocol, completion));
            }
            completion.response().await?
        }
    };
    Ok(response::json(&answer))
}

/// Runs a protocol's `GET` route whose path ends with a model's name.
pub(crate) async fn get_named_model(
    state: RouteState,
    describe: fn(&ServedModel) -> Value,
    uri: Uri,
    name: PathName,
) -> Response {
    let Ok(Path(name)) = name else {
        return state.refuse(ApiError::invalid("model", format!("{} is not UTF-8 once decoded", uri.path())));
    };
    match state.app.served.check_name(Some(&name)) {
        Ok(()) => response::json(&describe(&state.app.served)),
        Err(error) => state.refuse(error),
    }
}

pub(crate) async fn health(State(state): State<RouteState>) -> Response {
    match state.app.served.model().health() {
        Ok(()) => response::json(&json!({"status": "ok"})),
        Err(error) => state.refuse(error.into()),
    }
}

pub(crate) async fn report_metrics(State(state): State<RouteState>) -> Response {
    let app = &state.app;
    let report = app.metrics.report(app.served.name(), &app.served.model().stats(), &app.compiling);
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], report).into_response()
}

pub(crate) async fn not_found(State(state): State<RouteState>, uri: Uri) -> Response {
    let message = format!("there is no route {}; {}", uri.path(), state.protocol.route_hint);
    state.refuse(ApiError::new(404, "not_found", message))
}

pub(crate) async fn wrong_method(State(state): State<RouteState>, method: Method, uri: Uri) -> Response {
    state.refuse(ApiError::new(405, "method_not_allowed", format!("{} does not take {method}", uri.path())))
}
