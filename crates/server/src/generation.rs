//! Takes a prepared completion through the compiling stage to the engine.

use std::sync::Arc;

use weftline::protocol::{ApiError, Completion, CompletionEvent, Prepared};

use crate::app::App;
use crate::pool::Lease;
use crate::request_log::RequestLog;
use crate::selection::{Leased, holding};

/// The outcome of a cheap attempt to compile a request's grammar.
enum Attempt {
    Started(Box<Completion>),
    TooCostly(Box<Prepared>),
}

/// Compiles the request's grammar, if it has one, and hands the request to the engine. The completion keeps its
/// model loaded, and reports to the metrics and to `log`.
pub(crate) async fn start(
    app: &App,
    lease: &Arc<Lease>,
    log: RequestLog,
    prepared: Prepared,
) -> Result<Completion, ApiError> {
    log.set_prompt_tokens(prepared.prompt_tokens() as u64);
    let started = match prepared.grammar_bytes() {
        Some(bytes) => compile_and_start(app, lease, bytes, prepared).await?,
        None => app.reading.run(0, holding(lease, || prepared.start())).await?,
    };
    let Leased { lease, value: completion } = started;
    log.begin_completion(&completion);
    let metrics = app.metrics.clone();
    Ok(completion.on_event(move |event| {
        log.observe(event);
        if let Ok(CompletionEvent::Finished { usage, .. }) = event {
            metrics.observe_reply(lease.model_name(), usage);
        }
    }))
}

/// A short grammar can take seconds to compile, so it gets only a cheap attempt among the small ones.
async fn compile_and_start(
    app: &App,
    lease: &Arc<Lease>,
    bytes: usize,
    mut prepared: Prepared,
) -> Result<Leased<Completion>, ApiError> {
    if app.compiling.is_large(bytes) {
        return app.compiling.run(bytes, holding(lease, || prepared.start())).await;
    }
    let attempt = move || {
        if prepared.compile_if_cheap()? {
            Ok(Attempt::Started(Box::new(prepared.start()?)))
        } else {
            Ok(Attempt::TooCostly(Box::new(prepared)))
        }
    };
    match app.compiling.run(bytes, holding(lease, attempt)).await?.value {
        Attempt::Started(completion) => Ok(Leased { value: *completion, lease: lease.clone() }),
        Attempt::TooCostly(prepared) => {
            app.compiling.retry_as_large(holding(lease, || prepared.start())).await
        }
    }
}
