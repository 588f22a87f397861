//! The field `keep_alive`, which says how long a model stays loaded after a request.

use std::time::Duration;

use jiff::SignedDuration;
use serde_json::Value;

use crate::protocol::{ApiError, Job, JsonRequest};

/// The idle timeout that a request gives its model. With `None`, the timeout stays as it is.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeepAlive(Option<Duration>);

impl KeepAlive {
    /// Takes `keep_alive`, which is a number of seconds or a text such as `1h30m`. A negative time means forever.
    pub fn read(json: &mut JsonRequest) -> Result<Self, ApiError> {
        let Some(value) = json.take_value("keep_alive") else { return Ok(Self(None)) };
        let Some(seconds) = seconds_in(&value) else {
            return Err(ApiError::invalid(
                "keep_alive",
                r#"write a number of seconds, or a time such as "5m""#,
            ));
        };
        Ok(Self(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))))
    }

    /// Whether the model is to be unloaded once the request has ended.
    pub fn unloads(self) -> bool {
        self.0 == Some(Duration::ZERO)
    }

    /// The `done_reason` of a request that has no input, and so only loads or unloads its model.
    pub fn done_reason(self) -> &'static str {
        if self.unloads() { "unload" } else { "load" }
    }

    /// Makes `job` set the idle timeout of its model.
    pub fn apply(self, job: Job) -> Job {
        match self.0 {
            Some(idle_timeout) => Job::KeepAlive { idle_timeout, job: Box::new(job) },
            None => job,
        }
    }
}

fn seconds_in(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else { return value.as_f64() };
    match text.parse::<SignedDuration>() {
        Ok(duration) => Some(duration.as_secs_f64()),
        Err(_) => text.parse().ok().filter(|seconds: &f64| seconds.is_finite()),
    }
}
