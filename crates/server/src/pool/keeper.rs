//! The task that loads one resident, and unloads it when it is no longer needed.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use weftline::protocol::{ApiError, ServedModel};
use weftline::{Builder, Error};

use super::Pool;
use super::state::ResidentId;
use crate::catalog::Entry;
use crate::stage::unblock;

/// The task of one resident. It does not belong to any request, so a client that leaves harms no other.
#[derive(Clone)]
pub(super) struct Keeper {
    pub pool: Arc<Pool>,
    pub entry: Arc<Entry>,
    pub id: ResidentId,
}

impl Keeper {
    pub async fn run(self) {
        let outcome = self.load().await;
        let model = self.entry.name();
        match &outcome {
            Ok(served) => {
                let device = served.model().device().to_string();
                tracing::info!(model, device, context = served.model().context(), "loaded");
            }
            Err(error) => tracing::warn!(model, cause = error.message, "not loaded"),
        }
        self.pool.update(|state| state.finish_load(self.id, outcome));
        self.unload_when_unneeded().await;
    }

    pub async fn unload_when_unneeded(self) {
        self.wait_until_unneeded().await;
        if let Some(served) = self.pool.update(|state| state.begin_unload(self.id)) {
            drop_off_the_runtime(served).await;
            tracing::info!(model = self.entry.name(), "unloaded");
        }
        self.pool.update(|state| state.remove(self.id));
    }

    async fn load(&self) -> Result<ServedModel, ApiError> {
        self.pool.wait_until(|state| !state.has_predecessor(self.id)).await;
        let mut crowded_device = None;
        loop {
            let admission = self.wait_for_room(crowded_device).await?;
            let opened = self.with_files(|builder, path| builder.open(path)).await?;
            crowded_device = self.crowded_device(&admission, &opened);
            if crowded_device.is_none() {
                let model = opened.map_err(|error| self.failure(error))?;
                let keeper = self.clone();
                let served = unblock(move || keeper.pool.catalog.serve(&keeper.entry, model)).await?;
                return served.map_err(|cause| self.failure_of(&cause));
            }
            drop_off_the_runtime(opened).await;
            self.return_to_waiting();
        }
    }

    /// Runs `work` with the model's builder and path, on a thread that may block.
    pub async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(Builder, &Path) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let path = self.entry.stored.path.clone().ok_or_else(|| self.failure_of("it has no files"))?;
        let keeper = self.clone();
        unblock(move || work(keeper.pool.catalog.builder_for(&keeper.entry), &path)).await
    }

    /// The error for the requests that waited for a load. The cause is never the fault of a request.
    pub fn failure(&self, error: Error) -> ApiError {
        let mut failure = self.failure_of(&error.to_string());
        if let Error::DoesNotFit { .. } | Error::Device(weftline::kernels::Error::OutOfMemory(_)) = error {
            failure.status = 503;
            failure.code = "out_of_memory";
        }
        failure
    }

    pub fn failure_of(&self, cause: &str) -> ApiError {
        ApiError::new(500, "model_load_failed", format!("cannot load `{}`: {cause}", self.entry.name()))
    }

    /// Waits until the resident is retired and has no lease. This retires a resident that has been idle too long.
    async fn wait_until_unneeded(&self) {
        let mut changes = self.pool.state.subscribe();
        loop {
            let time_left = {
                let state = changes.borrow_and_update();
                let resident = state.get(self.id);
                if resident.is_unneeded() {
                    return;
                }
                resident.idle_time_left().filter(|_| resident.leases == 0)
            };
            if tokio::time::timeout(time_left.unwrap_or(Duration::MAX), changes.changed()).await.is_err() {
                self.pool.update(|state| state.get_mut(self.id).retire_if_idle_too_long());
            }
        }
    }
}

/// Dropping a model's last handle waits for its engine's thread to end, which must not hold up other requests.
async fn drop_off_the_runtime(model: impl Send + 'static) {
    drop(unblock(move || drop(model)).await);
}
