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
    retried: AtomicU64,
}

impl Stage {
    pub fn new(large_bytes: usize) -> Self {
        Self {
            large_bytes,
            small: Arc::new(Semaphore::new(SMALL_AT_ONCE)),
            large: Arc::new(Semaphore::new(LARGE_AT_ONCE)),
            waiting: AtomicUsize::new(0),
            admitted: AtomicU64::new(0),
            retried: AtomicU64::new(0),
        }
    }

    /// Runs `work` on an input of `bytes`, on a thread where it holds up no stream.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        run_blocking(self.admit(bytes).await, work).await
    }

    /// Runs `work` among the large inputs, for an input that has had its turn and proved costly for its size.
    pub async fn retry_as_large<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = self.wait_for(&self.large).await;
        self.retried.fetch_add(1, Ordering::Relaxed);
        run_blocking(permit, work).await
    }

    /// Whether an input of `bytes` waits among the large ones.
    pub fn is_large(&self, bytes: usize) -> bool {
        bytes >= self.large_bytes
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

    /// How many requests this stage has begun to work on a second time, among the large ones.
    pub fn retried(&self) -> u64 {
        self.retried.load(Ordering::Relaxed)
    }

    async fn admit(&self, bytes: usize) -> OwnedSemaphorePermit {
        let queue = if self.is_large(bytes) { &self.large } else { &self.small };
        let permit = self.wait_for(queue).await;
        self.admitted.fetch_add(1, Ordering::Relaxed);
        permit
    }

    async fn wait_for(&self, queue: &Arc<Semaphore>) -> OwnedSemaphorePermit {
        let _waiting = Counted::new(&self.waiting);
        queue.clone().acquire_owned().await.expect("the semaphore is never closed")
    }
}

/// The thread keeps `permit` until `work` ends, even if the request is dropped before then.
async fn run_blocking<T: Send + 'static>(
    permit: OwnedSemaphorePermit,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let outcome = unblock(move || {
        let _permit = permit;
        work()
    });
    outcome.await?
}

/// Runs `work` on a thread that may block. A panic there becomes an error.
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::new(500, "internal_error", error))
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
