//! Failures.

use serde_json::{Value, json};

/// A failure in OpenAI's shape.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ApiError {
    /// The HTTP status that goes with it.
    pub status: u16,
    /// A stable name for programs, such as `context_length_exceeded`.
    pub code: &'static str,
    /// The cause and the remedy, for people.
    pub message: String,
    /// The request's field that is at fault.
    pub param: Option<String>,
}

impl ApiError {
    /// An error that blames no field.
    pub fn new(status: u16, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), param: None }
    }

    /// The field `param` has a value that is not allowed.
    pub fn invalid(param: &str, cause: impl ToString) -> Self {
        Self::new(400, "invalid_value", format!("`{param}`: {}", cause.to_string())).param(param)
    }

    /// The field `param` asks for something that cannot be done.
    pub fn unsupported(param: &str, remedy: &str) -> Self {
        Self::new(400, "unsupported_parameter", format!("`{param}` is not supported{remedy}")).param(param)
    }

    /// Blames a field.
    #[must_use]
    pub fn param(mut self, name: &str) -> Self {
        self.param = Some(name.to_owned());
        self
    }

    /// The body of the response.
    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}
