//! The status and code of each failure.

use weftline_chat::Error as Chat;
use weftline_decide::Error as Decide;
use weftline_engine::Error as Engine;

use super::ApiError;
use crate::Error;

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match &error {
            Error::ContextExceeded { .. } => (400, "context_length_exceeded"),
            Error::Constraint(_) | Error::Engine(Engine::Constraint(_)) => (400, "invalid_constraint"),
            Error::NoTemplate => (400, "no_chat_template"),
            Error::Chat(error) => match **error {
                Chat::Request(_) | Chat::QuotedMarker => (400, "invalid_value"),
                Chat::Refused(_) | Chat::Render(_) | Chat::TooMuchWork(_) => (400, "template_error"),
                _ => (500, "template_error"),
            },
            Error::Engine(
                Engine::EmptyPrompt | Engine::Token { .. } | Engine::Sampling(_) | Engine::Invalid(_),
            ) => (400, "invalid_value"),
            Error::Decide(Decide::Json(_)) => (400, "invalid_json"),
            Error::Decide(Decide::TooLong { .. } | Decide::FarTooLong { .. }) => {
                (400, "context_length_exceeded")
            }
            Error::Decide(Decide::Template(_)) => (400, "template_error"),
            Error::Decide(_) => (400, "invalid_value"),
            Error::Engine(Engine::SnapshotMismatch { .. } | Engine::ForeignSnapshot) => {
                (400, "invalid_value")
            }
            Error::Engine(Engine::QueueFull { .. }) => (429, "queue_full"),
            Error::Engine(Engine::OutOfMemory { .. }) => (503, "out_of_memory"),
            Error::DeviceLost(_) | Error::Engine(Engine::Stopped) => (503, "device_lost"),
            Error::Device(weftline_kernels::Error::OutOfMemory(_)) => (503, "out_of_memory"),
            Error::Device(_) => (500, "device_error"),
            _ => (500, "internal_error"),
        };
        let field = if let Error::Decide(cause) = &error { cause.field() } else { None };
        field.into_iter().fold(Self::new(status, code, &error), Self::param)
    }
}
