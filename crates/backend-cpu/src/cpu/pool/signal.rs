//! Waiting that spins briefly, then sleeps.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Covers most gaps between kernels. After this a waiter offers its core, which the thread that it waits
/// for may need.
const YIELD_AFTER: Duration = Duration::from_micros(20);

/// Covers the gap between two steps.
const SLEEP_AFTER: Duration = Duration::from_millis(1);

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
        let mut waited = Duration::ZERO;
        while waited < SLEEP_AFTER {
            if waited > YIELD_AFTER {
                std::thread::yield_now();
            }
            for _ in 0..64 {
                if condition() {
                    return;
                }
                std::hint::spin_loop();
            }
            waited = start.get_or_insert_with(Instant::now).elapsed();
        }
        self.sleepers.fetch_add(1, SeqCst);
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.changed.wait_while(guard, |()| !condition()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub fn sleepers(&self) -> usize {
        self.sleepers.load(SeqCst)
    }

    /// Costs one load while nobody sleeps.
    pub fn notify(&self) {
        if self.sleepers() > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}
