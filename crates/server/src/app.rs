//! What every route shares.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::FromRef;
use weftline::decide::Decider;
use weftline::openai::{ApiError, Completion, OpenAi, Prepared};

use crate::body::{Body, BodyLimit};
use crate::metrics::Metrics;
use crate::stage::Stage;

/// The size from which a request's body waits among the large ones to be parsed and tokenized.
const LARGE_BODY_BYTES: usize = 256 << 10;
/// The size from which a grammar waits among the large ones to be compiled.
const LARGE_GRAMMAR_BYTES: usize = 16 << 10;

pub(crate) struct App {
    pub api: OpenAi,
    pub decider: Decider,
    pub metrics: Arc<Metrics>,
    /// When the server started, in seconds since 1970.
    pub started: u64,
    /// Parsing bodies, rendering templates and tokenizing.
    pub reading: Stage,
    /// Compiling schemas and grammars. Requests that have none never wait for it.
    pub compiling: Stage,
    body_limit: BodyLimit,
}

impl App {
    pub fn new(api: OpenAi, decider: Decider, body_limit: usize) -> Self {
        Self {
            api,
            decider,
            metrics: Arc::new(Metrics::new()),
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            reading: Stage::new(LARGE_BODY_BYTES),
            compiling: Stage::new(LARGE_GRAMMAR_BYTES),
            body_limit: BodyLimit(body_limit),
        }
    }

    /// Runs `work` on a request's body in the reading stage.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(&Self, Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let app = self.clone();
        self.reading.run(body.max_len(), move || work(&app, body)).await
    }

    /// Compiles the request's grammar, if it has one, and hands the request to the engine.
    pub async fn start(&self, prepared: Prepared) -> Result<Completion, ApiError> {
        let completion = match prepared.grammar_bytes() {
            Some(bytes) => self.compiling.run(bytes, || prepared.start()).await?,
            None => self.reading.run(0, || prepared.start()).await?,
        };
        let metrics = self.metrics.clone();
        Ok(completion.on_reply(move |usage| metrics.observe_reply(usage)))
    }

    /// Refuses a request that names a model which is not served. One that names none gets the served model.
    pub fn check_model(&self, requested: Option<&str>) -> Result<(), ApiError> {
        let served = self.api.name();
        match requested {
            Some(name) if !name.is_empty() && name != served => {
                let message = format!("there is no model `{name}`; this server has `{served}`");
                Err(ApiError::new(404, "model_not_found", message).param("model"))
            }
            _ => Ok(()),
        }
    }
}

impl FromRef<Arc<App>> for BodyLimit {
    fn from_ref(app: &Arc<App>) -> Self {
        app.body_limit
    }
}
