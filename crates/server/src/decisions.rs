//! `/v1/systemone`, which answers typed questions about a text. `weftline::decide` defines its JSON.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::json;
use weftline::decide;
use weftline::protocol::ApiError;

use crate::app::{App, RouteState};
use crate::body::RequestBody;
use crate::response;

/// How the names of System One's hosted models begin. Its clients send `jev-latest` when their user names no
/// model, so these names stand for the served model.
const SYSTEM_ONE_MODEL_PREFIX: &str = "jev-";

pub(crate) async fn ask(State(state): State<RouteState>, request: Request) -> Response {
    match answer(&state.app, RequestBody::of(request)).await {
        Ok(answers) => response::json(&json!(answers)),
        Err(error) => state.refuse(error),
    }
}

async fn answer(app: &Arc<App>, body: RequestBody) -> Result<decide::Response, ApiError> {
    if body.is_multipart {
        return Err(ApiError::unsupported("assets", ": images cannot be read; send text only"));
    }
    let body_bytes = body.max_len();
    let request =
        app.read(body, |_, body| decide::Request::from_json(&body.json_text()?).map_err(api_error)).await?;
    app.served
        .check_name(request.model.as_deref().filter(|name| !name.starts_with(SYSTEM_ONE_MODEL_PREFIX)))?;

    let asking = app.served.decider().ask(&request);
    let mut answers = app.reading.drive(body_bytes, asking).await.map_err(api_error)?;
    answers.model = app.served.name().to_owned();
    Ok(answers)
}

fn api_error(error: decide::Error) -> ApiError {
    weftline::Error::from(error).into()
}
