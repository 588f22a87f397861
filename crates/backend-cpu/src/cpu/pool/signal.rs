//! Waiting that spins briefly, then sleeps.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Longer than the gaps between the kernels of a step, and short beside a scheduler's time slice.
const SPIN: Duration = Duration::from_micros(200);

/// Conditions must be read and changed with `SeqCst`, so that either the waiter sees the change or the
/// notifier sees the waiter.
#[derive(Debug, Default)]
pub struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    pub fn wait_until(&self, condition: impl Fn() -> bool) {
        let mut start = None;
        while start.is_none_or(|start: Instant| start.elapsed() < SPIN) {
            for _ in 0..64 {
                if condition() {
                    return;
                }
                std::hint::spin_loop();
            }
            start.get_or_insert_with(Instant::now);
        }
        self.sleepers.fetch_add(1, SeqCst);
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.changed.wait_while(guard, |()| !condition()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Costs one load while nobody sleeps.
    pub fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}
