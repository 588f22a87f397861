//! What every route shares.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Semaphore;
use weftline::decide::Decider;
use weftline::openai::{ApiError, OpenAi};

use crate::failure::Failure;
use crate::guard::Guard;
use crate::metrics::Responses;

/// How many requests are rendered and tokenized at once. Each may take many times its size in memory.
const PREPARERS: usize = 8;

pub(crate) struct App {
    pub api: OpenAi,
    pub decider: Decider,
    pub guard: Guard,
    pub body_limit: usize,
    pub responses: Responses,
    /// In seconds since 1970.
    pub started: u64,
    preparers: Arc<Semaphore>,
}

impl App {
    pub fn new(api: OpenAi, decider: Decider, guard: Guard, body_limit: usize) -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let preparers = Arc::new(Semaphore::new(PREPARERS));
        Self { api, decider, guard, body_limit, responses: Responses::default(), started, preparers }
    }

    /// Runs the part of a request that keeps a thread busy, where it holds up no stream.
    pub async fn prepare<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&OpenAi) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, Failure> {
        let turn = self.preparers.clone().acquire_owned().await;
        let outcome = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&self.api)
        });
        Ok(outcome.await.map_err(|error| ApiError::new(500, "internal_error", error))??)
    }
}
