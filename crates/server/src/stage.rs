//! Admission control for the CPU work, such as tokenizing, that comes before a request reaches the engine.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use weftline::protocol::ApiError;

/// How many small inputs a stage works on at once.
const SMALL_AT_ONCE: usize = 8;
/// How many large inputs a stage works on at once. Each may take seconds, and a hundred times its size in memory.
const LARGE_AT_ONCE: usize = 2;

/// One stage of preparing requests. Small and large inputs wait in separate queues, so large ones never hold
/// up small ones. A request whose client leaves is dropped, which takes it out of its queue.
pub(crate) struct Stage {
    /// The size from which an input is large.
    large_bytes: usize,
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    waiting: AtomicUsize,
    admitted: AtomicU64,
}

impl Stage {
    pub fn new(large_bytes: usize) -> Self {
        Self {
            large_bytes,
            small: Arc::new(Semaphore::new(SMALL_AT_ONCE)),
            large: Arc::new(Semaphore::new(LARGE_AT_ONCE)),
            waiting: AtomicUsize::new(0),
            admitted: AtomicU64::new(0),
        }
    }

    /// Runs `work` on an input of `bytes`, on a thread where it holds up no stream.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = self.admit(bytes).await;
        let outcome = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        outcome.await.map_err(|error| ApiError::new(500, "internal_error", error))?
    }

    /// Awaits `work`, which tokenizes an input of `bytes` when it is first polled, and then waits for the
    /// engine. Only that first poll takes a place in the stage. Dropping this cancels the work.
    pub async fn drive<T>(&self, bytes: usize, work: impl Future<Output = T>) -> T {
        let mut permit = Some(self.admit(bytes).await);
        let can_block = Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
        let mut work = pin!(work);
        std::future::poll_fn(|context| {
            let _permit = permit.take();
            if can_block {
                tokio::task::block_in_place(|| work.as_mut().poll(context))
            } else {
                work.as_mut().poll(context)
            }
        })
        .await
    }

    /// How many requests wait for this stage.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::Relaxed)
    }

    /// How many requests this stage has begun to work on.
    pub fn admitted(&self) -> u64 {
        self.admitted.load(Ordering::Relaxed)
    }

    async fn admit(&self, bytes: usize) -> OwnedSemaphorePermit {
        let lane = if bytes < self.large_bytes { &self.small } else { &self.large };
        let _waiting = Counted::new(&self.waiting);
        let permit = lane.clone().acquire_owned().await.expect("the semaphore is never closed");
        self.admitted.fetch_add(1, Ordering::Relaxed);
        permit
    }
}

/// Adds one to a count for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
