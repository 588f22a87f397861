//! JSON in and out.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use weftline::openai::ApiError;

use crate::app::App;
use crate::body::{receive, text};
use crate::failure::Failure;

const MAX_NESTING: usize = 64;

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
