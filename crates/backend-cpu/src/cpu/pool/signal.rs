//! A spin-wait that falls back to sleeping.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// How long a waiter spins before it yields its core, which the thread that it waits for may need. This covers most
/// gaps between two kernels.
const YIELD_AFTER: Duration = Duration::from_micros(20);

/// How long a waiter spins or yields before it sleeps. This covers the gap between two steps.
const SLEEP_AFTER: Duration = Duration::from_millis(1);

/// Wakes threads that wait for a condition. The condition must be read and changed with `SeqCst`, so that either the
/// waiter sees the change or the notifier sees the waiter.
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

    /// Wakes the sleeping waiters. If none sleeps, this costs one atomic load.
    pub fn notify(&self) {
        if self.sleepers() > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}
