//! JSON in and out, and failures in OpenAI's shape.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_lite::StreamExt;
use serde_json::Value;
use weftline::openai::ApiError;

use crate::app::App;

const MAX_NESTING: usize = 64;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// A request's body, within the limits on size and nesting; or a response's.
pub(crate) struct Json(pub Value);

impl FromRequest<Arc<App>> for Json {
    type Rejection = Failure;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Failure> {
        let bytes = receive(request, app.body_limit).await?;
        let invalid =
            |error| ApiError::new(400, "invalid_json", format!("the body is not valid JSON: {error}"));
        let body = serde_json::from_str(text(&bytes)?).map_err(invalid)?;
        if nesting(&body) > MAX_NESTING {
            let message = format!("the body is nested more than {MAX_NESTING} deep; flatten it");
            return Err(ApiError::new(400, "invalid_json", message).into());
        }
        Ok(Self(body))
    }
}

/// A body as text. JSON is UTF-8, and a parser may skip the byte order mark that Windows puts first.
pub(crate) fn text(bytes: &[u8]) -> Result<&str, ApiError> {
    let refuse = |cause| ApiError::new(400, "invalid_json", format!("the body is {cause}; send it as UTF-8"));
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [_, 0, ..] | [0, _, ..] = bytes {
        return Err(refuse("UTF-16".into()));
    }
    let text = str::from_utf8(bytes)
        .map_err(|error| refuse(format!("not UTF-8 at byte {}", error.valid_up_to())))?;
    Ok(text.trim_start_matches('\u{FEFF}'))
}

/// A request's bytes, within the limits on size and time.
pub(crate) async fn receive(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let late =
        |_| ApiError::new(408, "body_timeout", format!("the body took over {BODY_TIMEOUT:?} to arrive"));
    tokio::time::timeout(BODY_TIMEOUT, read(request, limit)).await.map_err(late)?
}

/// Reads a long body to its end too, keeping none of it: a client that is still sending misses the refusal.
async fn read(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let (mut stream, mut bytes, mut length) = (request.into_body().into_data_stream(), Vec::new(), 0_usize);
    let broken = |error| ApiError::new(400, "invalid_json", format!("the body broke off: {error}"));
    while let Some(chunk) = stream.try_next().await.map_err(broken)? {
        length = length.saturating_add(chunk.len());
        if length <= limit {
            bytes.extend_from_slice(&chunk);
        }
    }
    let message =
        || format!("the body has {length} bytes, and the limit is {limit}; shorten it or raise the limit");
    (length <= limit).then_some(bytes).ok_or_else(|| ApiError::new(413, "body_too_large", message()))
}

/// The parser has its own, higher limit, which bounds this recursion.
fn nesting(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(nesting).max().unwrap_or(0),
        _ => 0,
    }
}

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.0.to_string()).into_response()
    }
}

/// What a route fails with. `?` makes one from an [`ApiError`] or a [`weftline::Error`].
pub(crate) struct Failure(ApiError);

impl<E: Into<ApiError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(self.0.to_json())).into_response();
        let hint = match status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
