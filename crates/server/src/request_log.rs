//! One `tracing` event for each request, which is written when the response has ended.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use weftline::protocol::{ApiError, Completion, CompletionEvent, TotalUsage};

/// The status that nginx logs for a client that left before its response began.
const CLIENT_LEFT: u16 = 499;

/// The code of the error that a response carries. The error's message is not logged, since it may quote the prompt.
#[derive(Clone, Copy)]
pub(crate) struct ErrorCode(pub &'static str);

/// The log line of one request, in the making. The line is written when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    arrived: Instant,
    route: String,
    status: u16,
    error: Option<&'static str>,
    model: Option<String>,
    body: Option<String>,
    /// The time from the request's arrival until the engine had it, which includes any wait for a load.
    preparation: Duration,
    time_to_first_token: Option<Duration>,
    /// The tokens after the first of each choice, and the time that they took.
    decoded_tokens: u64,
    decode_time: Duration,
    prompt_tokens: Option<u64>,
    token_counter: Option<Arc<AtomicUsize>>,
    /// Only a completion that has run to its end has this.
    usage: Option<TotalUsage>,
}

/// Gives each request a [`RequestLog`] among its extensions.
pub(crate) async fn log_request(mut request: Request, next: Next) -> Response {
    let log = RequestLog(Arc::new(Mutex::new(Line {
        arrived: Instant::now(),
        // The query is left out, because some clients put their key there.
        route: format!("{:.16} {:.200}", request.method().as_str(), request.uri().path()),
        status: CLIENT_LEFT,
        error: None,
        model: None,
        body: None,
        preparation: Duration::ZERO,
        time_to_first_token: None,
        decoded_tokens: 0,
        decode_time: Duration::ZERO,
        prompt_tokens: None,
        token_counter: None,
        usage: None,
    })));
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    log.set_response(&response);
    response
}

impl RequestLog {
    /// The log of a request that has been through [`log_request`].
    pub fn of(request: &Request) -> Self {
        request.extensions().get::<Self>().expect("every route is behind the log").clone()
    }

    /// Records the name that the client sent, or the name of the model that it selected.
    pub fn set_model(&self, name: &str) {
        self.line().model = Some(format!("{name:.200}"));
    }

    pub fn set_body(&self, body: &str) {
        self.line().body = Some(body.to_owned());
    }

    pub fn set_prompt_tokens(&self, count: u64) {
        self.line().prompt_tokens = Some(count);
    }

    /// Records that the engine has the request. It counts as cancelled until its last event.
    pub fn begin_completion(&self, completion: &Completion) {
        let mut line = self.line();
        line.token_counter = Some(completion.token_counter());
        line.preparation = completion.submitted_at().duration_since(line.arrived);
        line.error = Some("cancelled");
    }

    pub fn observe(&self, event: &Result<CompletionEvent, ApiError>) {
        match event {
            Ok(CompletionEvent::Finished { usage, .. }) if usage.generated_tokens > 0 => {
                let mut line = self.line();
                let first_token = line.preparation + usage.queued + usage.prefill;
                line.time_to_first_token =
                    Some(line.time_to_first_token.unwrap_or(first_token).min(first_token));
                line.decoded_tokens += u64::from(usage.generated_tokens - 1);
                line.decode_time += usage.decode;
            }
            Ok(CompletionEvent::Usage(usage)) => {
                let mut line = self.line();
                line.usage = Some(*usage);
                line.error = None;
            }
            Ok(_) => {}
            Err(error) => self.line().error = Some(error.code),
        }
    }

    fn set_response(&self, response: &Response) {
        let mut line = self.line();
        line.status = response.status().as_u16();
        if let Some(ErrorCode(code)) = response.extensions().get() {
            line.error = Some(code);
        }
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Line {
    /// A client's text goes only into fields, which subscribers quote and escape, so it cannot forge a line.
    fn drop(&mut self) {
        let has_speed = self.decoded_tokens > 0 && !self.decode_time.is_zero();
        let tokens_per_second = self.decoded_tokens as f64 / self.decode_time.as_secs_f64();
        let counted_tokens =
            self.token_counter.as_ref().map(|counter| counter.load(Ordering::Relaxed) as u64);
        tracing::info!(
            target: "weftline_server::request",
            route = self.route,
            model = self.model,
            status = self.status,
            error = self.error,
            prompt_tokens = self.usage.map(|usage| usage.prompt_tokens).or(self.prompt_tokens),
            cached_tokens = self.usage.map(|usage| usage.cached_tokens),
            generated_tokens = self.usage.map(|usage| usage.generated_tokens).or(counted_tokens),
            first_token_ms = self.time_to_first_token.map(|time| time.as_millis()),
            tokens_per_second = has_speed.then(|| (tokens_per_second * 10.0).round() / 10.0),
            total_ms = self.arrived.elapsed().as_millis(),
            body = self.body,
        );
    }
}
