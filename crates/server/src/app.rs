//! The state that every route shares.

use std::sync::Arc;

use axum::http::Uri;
use axum::response::Response;
use weftline::protocol::{ApiError, Protocol};

use crate::guard::Guard;
use crate::metrics::Metrics;
use crate::pool::Pool;
use crate::response;
use crate::stage::Stage;

/// The size from which a request's body waits among the large ones to be parsed and tokenized.
const LARGE_BODY_BYTES: usize = 256 << 10;
/// The size from which a grammar waits among the large ones to be compiled.
const LARGE_GRAMMAR_BYTES: usize = 16 << 10;

/// The models, the options and the counters of a running server.
pub(crate) struct App {
    pub protocols: &'static [&'static Protocol],
    pub pool: Arc<Pool>,
    pub guard: Guard,
    /// The most bytes in a request's body, both before and after decompression.
    pub body_limit: usize,
    /// Whether a request's log line has its body.
    pub logs_prompts: bool,
    pub metrics: Arc<Metrics>,
    /// The stage that parses bodies, renders chat templates and tokenizes.
    pub reading: Stage,
    /// The stage that compiles schemas and grammars. A request that has neither never waits for it.
    pub compiling: Stage,
}

impl App {
    pub fn new(
        protocols: &'static [&'static Protocol],
        pool: Arc<Pool>,
        guard: Guard,
        body_limit: usize,
        logs_prompts: bool,
    ) -> Self {
        Self {
            protocols,
            pool,
            guard,
            body_limit,
            logs_prompts,
            metrics: Arc::new(Metrics::new()),
            reading: Stage::new(LARGE_BODY_BYTES),
            compiling: Stage::new(LARGE_GRAMMAR_BYTES),
        }
    }

    /// The first of the protocols whose routes share the most leading segments with the path of `uri`.
    pub fn protocol_of(&self, uri: &Uri) -> &'static Protocol {
        let shared_segments = |path: &str| {
            path.split('/').zip(uri.path().split('/')).take_while(|(ours, theirs)| ours == theirs).count()
        };
        let closeness =
            |protocol: &Protocol| protocol.routes.iter().map(|route| shared_segments(route.path)).max();
        let closest = self.protocols.iter().rev().max_by_key(|protocol| closeness(protocol));
        closest.expect("a server has a protocol")
    }

    /// The response to a request that failed, in the shape of the protocol that `uri` belongs to.
    pub fn refuse(&self, uri: &Uri, error: ApiError) -> Response {
        response::error(self.protocol_of(uri), &error)
    }
}

impl Drop for App {
    fn drop(&mut self) {
        self.pool.close();
    }
}
