//! The state that every route shares.

use std::sync::Arc;

use axum::response::Response;
use weftline::protocol::{ApiError, Completion, Prepared, Protocol, ServedModel};

use crate::body::RequestBody;
use crate::guard::Guard;
use crate::metrics::Metrics;
use crate::response;
use crate::stage::Stage;

/// The size from which a request's body waits among the large ones to be parsed and tokenized.
const LARGE_BODY_BYTES: usize = 256 << 10;
/// The size from which a grammar waits among the large ones to be compiled.
const LARGE_GRAMMAR_BYTES: usize = 16 << 10;

/// The model, the options and the counters of a running server.
pub(crate) struct App {
    pub served: ServedModel,
    pub guard: Guard,
    /// The most bytes in a request's body, both before and after decompression.
    pub body_limit: usize,
    pub metrics: Arc<Metrics>,
    /// The stage that parses bodies, renders chat templates and tokenizes.
    pub reading: Stage,
    /// The stage that compiles schemas and grammars. A request that has neither never waits for it.
    pub compiling: Stage,
}

impl App {
    pub fn new(served: ServedModel, guard: Guard, body_limit: usize) -> Self {
        Self {
            served,
            guard,
            body_limit,
            metrics: Arc::new(Metrics::new()),
            reading: Stage::new(LARGE_BODY_BYTES),
            compiling: Stage::new(LARGE_GRAMMAR_BYTES),
        }
    }

    /// Runs `work` on a request's body in the reading stage.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        body: RequestBody,
        work: impl FnOnce(&ServedModel, RequestBody) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let app = self.clone();
        let bytes = body.max_len();
        self.reading.run(bytes, move || work(&app.served, body)).await
    }

    /// Compiles the request's grammar, if it has one, and hands the request to the engine.
    pub async fn start(&self, prepared: Prepared) -> Result<Completion, ApiError> {
        let completion = match prepared.grammar_bytes() {
            Some(bytes) => self.compile_and_start(prepared, bytes).await?,
            None => self.reading.run(0, || prepared.start()).await?,
        };
        let metrics = self.metrics.clone();
        Ok(completion.on_reply(move |usage| metrics.observe_reply(usage)))
    }

    /// A short grammar can take seconds to compile, so it gets only a cheap attempt among the small ones.
    async fn compile_and_start(&self, mut prepared: Prepared, bytes: usize) -> Result<Completion, ApiError> {
        if self.compiling.is_large(bytes) {
            return self.compiling.run(bytes, || prepared.start()).await;
        }
        let attempt = self.compiling.run(bytes, move || {
            if prepared.compile_if_cheap()? {
                Ok(Attempt::Started(Box::new(prepared.start()?)))
            } else {
                Ok(Attempt::TooCostly(Box::new(prepared)))
            }
        });
        match attempt.await? {
            Attempt::Started(completion) => Ok(*completion),
            Attempt::TooCostly(prepared) => self.compiling.retry_as_large(|| prepared.start()).await,
        }
    }
}

/// The outcome of a cheap attempt to compile a request's grammar.
enum Attempt {
    Started(Box<Completion>),
    TooCostly(Box<Prepared>),
}

/// The server's state, with the protocol that the current route belongs to.
#[derive(Clone)]
pub(crate) struct RouteState {
    pub app: Arc<App>,
    pub protocol: &'static Protocol,
}

impl RouteState {
    /// The response to a request that failed, in the shape of the route's protocol.
    pub fn refuse(&self, error: ApiError) -> Response {
        response::error(self.protocol, &error)
    }
}
