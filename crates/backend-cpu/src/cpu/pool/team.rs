//! The pools of the runners of one backend.
//!
//! Each runner brings a pool, but works with whichever was used last. Runners that take turns, as a model and its
//! draft do, thus share one set of awake threads while the others sleep. Runners that work at once get one each.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weftline_kernels::Result;

use super::Pool;

/// The pools that are not at work, the latest last.
#[derive(Clone, Default)]
pub struct Team(Arc<Mutex<Vec<Pool>>>);

/// A runner's claim to one of its team's pools.
pub struct Member(Team);

/// A pool at work. It goes back even if a kernel panics.
struct Loan<'a>(&'a Team, Option<Pool>);

impl Team {
    /// Adds a pool of `threads`, which lasts as long as the member.
    pub fn join(&self, threads: usize) -> Result<Member> {
        let pool = Pool::new(threads)?;
        self.idle().insert(0, pool);
        Ok(Member(self.clone()))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Pool>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Team").finish_non_exhaustive()
    }
}

impl Member {
    pub fn work<R>(&mut self, work: impl FnOnce(&mut Pool) -> R) -> R {
        let mut loan = Loan(&self.0, self.0.idle().pop());
        work(loan.1.as_mut().expect("there is a pool for each member"))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let pool = self.0.idle().remove(0);
        // Its threads are joined once the lock is free.
        drop(pool);
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.idle().extend(self.1.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_share_a_pool_unless_they_work_at_once() {
        let team = Team::default();
        let identity = |pool: &mut Pool| Arc::as_ptr(&pool.shared);
        let mut first = team.join(2).unwrap();
        let mut second = team.join(2).unwrap();
        assert_eq!(first.work(identity), second.work(identity));
        first.work(|pool| assert_ne!(identity(pool), second.work(identity)));
        let warm = first.work(identity);
        drop(first);
        assert_eq!((second.work(identity), team.idle().len()), (warm, 1));
        drop(second);
        assert!(team.idle().is_empty());
    }
}
