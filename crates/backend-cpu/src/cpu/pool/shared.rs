//! Shares thread pools among the runners of one backend.
//!
//! Each runner adds a pool, but computes on whichever pool was used last. Runners that alternate, such as a target
//! model and its draft model, therefore share one set of awake threads while the other threads sleep. Runners that
//! compute at the same time get one pool each.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weftline_kernels::Result;

use super::ThreadPool;

/// The idle pools of a backend, with the most recently used pool last.
#[derive(Clone, Default)]
pub struct SharedPools(Arc<Mutex<Vec<ThreadPool>>>);

/// A runner's right to use one of the [`SharedPools`].
pub struct PoolHandle(SharedPools);

/// A pool that is in use. Dropping the loan returns the pool, even if a kernel panics.
struct Loan<'a> {
    owner: &'a SharedPools,
    pool: Option<ThreadPool>,
}

impl SharedPools {
    /// Adds a pool of `threads` threads. Dropping the handle removes a pool again.
    pub fn join(&self, threads: usize) -> Result<PoolHandle> {
        let pool = ThreadPool::new(threads)?;
        self.idle().insert(0, pool);
        Ok(PoolHandle(self.clone()))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<ThreadPool>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for SharedPools {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SharedPools").finish_non_exhaustive()
    }
}

impl PoolHandle {
    /// Calls `work` with the most recently used idle pool.
    pub fn work<R>(&mut self, work: impl FnOnce(&mut ThreadPool) -> R) -> R {
        let mut loan = Loan { owner: &self.0, pool: self.0.idle().pop() };
        work(loan.pool.as_mut().expect("there is a pool for each handle"))
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        let pool = self.0.idle().remove(0);
        // Dropping the pool joins its threads, which must not happen while the lock is held.
        drop(pool);
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.owner.idle().extend(self.pool.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runners_share_a_pool_unless_they_work_at_once() {
        let pools = SharedPools::default();
        let identity = |pool: &mut ThreadPool| Arc::as_ptr(&pool.state);
        let mut first = pools.join(2).unwrap();
        let mut second = pools.join(2).unwrap();
        assert_eq!(first.work(identity), second.work(identity));
        first.work(|pool| assert_ne!(identity(pool), second.work(identity)));
        let warm = first.work(identity);
        drop(first);
        assert_eq!((second.work(identity), pools.idle().len()), (warm, 1));
        drop(second);
        assert!(pools.idle().is_empty());
    }
}
