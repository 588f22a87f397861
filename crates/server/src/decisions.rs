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

pub(crate) async fn ask(State(app): State<Arc<App>>, body: Body) -> Result<Json, Failure> {
    let limit = app.body_limit;
    let request =
        app.clone().prepare(move |_| decide::Request::from_json(&body.text(limit)?).map_err(refusal)).await?;
    let mut response = apart(app.decider.ask(&request)).await.map_err(refusal)?;
    response.model = app.api.name().to_owned();
    Ok(Json(json!(response)))
}

pub(crate) async fn embed(State(app): State<Arc<App>>, Json(body): Json) -> Result<Json, Failure> {
    let request = EmbedRequest::from_value(body).map_err(refusal)?;
    let mut embeddings = apart(app.decider.embed(&request)).await.map_err(refusal)?;
    embeddings.model = app.api.name().to_owned();
    Ok(Json(embeddings.to_openai(request.base64)))
}

/// The model as System One clients list it. Its date is the day that the server started.
pub(crate) fn listing(app: &App) -> Value {
    let started = jiff::Timestamp::try_from(SystemTime::UNIX_EPOCH + Duration::from_secs(app.started));
    let date = started.unwrap_or_default().strftime("%Y-%m-%d").to_string();
    json!({"name": app.api.name(), "description": "A local model, served by Weftline", "release_date": date})
}

/// Polls `work`, which tokenizes as it goes, where it holds up no stream. Dropping this still cancels it.
async fn apart<T>(work: impl Future<Output = T>) -> T {
    let can_block =
        tokio::runtime::Handle::current().runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread;
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| match can_block {
        true => tokio::task::block_in_place(|| work.as_mut().poll(context)),
        false => work.as_mut().poll(context),
    })
    .await
}

fn refusal(error: decide::Error) -> ApiError {
    weftline::Error::from(error).into()
}
