//! Retries with exponential backoff: which errors are retried, how often, and after how long a pause.

use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder, BlockingRetryable, ExponentialBackoff, ExponentialBuilder};

use crate::http::{Response, header};
use crate::{Error, Result};

/// A server that asks for a longer wait than this is not tried again. The hub's rate limits last five minutes.
const MAX_WAIT: Duration = Duration::from_secs(330);

/// The pauses before each of three new tries: 0.25, 1 and 4 seconds.
pub(crate) fn backoff() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(250))
        .with_factor(4.0)
        .with_max_times(3)
        .build()
}

/// Runs `request`, and retries it after each transient error until [`backoff`] runs out.
pub(crate) fn with_retries<T>(request: impl FnMut() -> Result<T>) -> Result<T> {
    request
        .retry(backoff())
        .when(is_transient)
        .notify(|error, pause| {
            let wait = wait_asked_by(error);
            tracing::warn!(%error, pause = ?pause.max(wait), "retrying a request");
            // The backoff's own pause follows this sleep.
            std::thread::sleep(wait.saturating_sub(pause));
        })
        .call()
}

/// Whether the same request may succeed after a pause.
pub(crate) fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Unreachable { .. } | Error::RateLimited { .. }) && wait_asked_by(error) <= MAX_WAIT
}

/// The wait that the server asked for in `error`, or zero.
pub(crate) fn wait_asked_by(error: &Error) -> Duration {
    match error {
        Error::RateLimited { wait: Some(wait), .. } => *wait,
        _ => Duration::ZERO,
    }
}

/// The wait that a response asks for in `Retry-After`, which holds seconds or a date.
pub(crate) fn retry_after(response: &Response) -> Option<Duration> {
    let value = header(response, "retry-after")?;
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = |text| httpdate::parse_http_date(text).ok();
    // The server's clock may differ from this machine's.
    let now = header(response, "date").and_then(date).unwrap_or_else(SystemTime::now);
    Some(date(value)?.duration_since(now).unwrap_or_default())
}

/// The time until the hub's rate limit resets, from a header such as `RateLimit: "api";r=0;t=55`.
pub(crate) fn rate_limit_reset(response: &Response) -> Option<Duration> {
    let mut parameters = header(response, "ratelimit")?.split([';', ',']);
    let seconds = parameters.find_map(|parameter| parameter.trim().strip_prefix("t="))?;
    Some(Duration::from_secs(seconds.parse().ok()?))
}
