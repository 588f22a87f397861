//! `/v1/systemone` and `/v1/embeddings`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::State;
use serde_json::{Value, json};
use weftline::decide::{self, EmbedRequest};
use weftline::openai::ApiError;

use crate::app::App;
use crate::body::Body;
use crate::failure::Failure;
use crate::json::Json;

/// How the names of System One's hosted models begin. Its clients send `jev-latest` when their user names no
/// model, so these names stand for the served one.
const SYSTEM_ONE_MODELS: &str = "jev-";

pub(crate) async fn ask(State(app): State<Arc<App>>, body: Body) -> Result<Json, Failure> {
    if body.is_multipart {
        return Err(ApiError::unsupported("assets", ": images cannot be read; send text only").into());
    }
    let bytes = body.max_len();
    let request =
        app.read(body, |_, body| decide::Request::from_json(&body.json_text()?).map_err(refusal)).await?;
    app.check_model(request.model.as_deref().filter(|name| !name.starts_with(SYSTEM_ONE_MODELS)))?;
    let mut response = app.reading.drive(bytes, app.decider.ask(&request)).await.map_err(refusal)?;
    response.model = app.api.name().to_owned();
    Ok(Json(json!(response)))
}

pub(crate) async fn embed(State(app): State<Arc<App>>, body: Body) -> Result<Json, Failure> {
    let bytes = body.max_len();
    let request = app.read(body, |_, body| EmbedRequest::from_value(body.json()?).map_err(refusal)).await?;
    app.check_model(request.model.as_deref())?;
    let mut embeddings = app.reading.drive(bytes, app.decider.embed(&request)).await.map_err(refusal)?;
    embeddings.model = app.api.name().to_owned();
    Ok(Json(embeddings.to_openai(request.base64)))
}

/// The model as System One clients list it. Its date is the day that the server started.
pub(crate) fn listing(app: &App) -> Value {
    let started = jiff::Timestamp::try_from(SystemTime::UNIX_EPOCH + Duration::from_secs(app.started));
    let date = started.unwrap_or_default().strftime("%Y-%m-%d").to_string();
    json!({"name": app.api.name(), "description": "A local model, served by Weftline", "release_date": date})
}

fn refusal(error: decide::Error) -> ApiError {
    weftline::Error::from(error).into()
}
