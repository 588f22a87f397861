//! Decides whether the host sleeps or polls until the GPU is done.
//!
//! A thread that has slept takes about 0.2 ms to wake and to make the next submission. That is hidden while more
//! work is queued, and nothing beside a long wait. Otherwise polling saves most of it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

/// The longest wait that is worth a busy core.
const SHORT: Duration = Duration::from_millis(8);

#[derive(Default)]
pub struct Patience {
    submitted: AtomicU64,
    /// Whether the latest wait for the end of the queue was short, as the next is then likely to be.
    was_short: AtomicBool,
}

impl Patience {
    /// Counts a submission, and returns its number.
    pub fn count(&self) -> u64 {
        self.submitted.fetch_add(1, Relaxed) + 1
    }

    /// Waits for submission `number`. It may poll `is_running` for a while, and always ends with `sleep`.
    pub fn wait<T>(&self, number: u64, mut is_running: impl FnMut() -> bool, sleep: impl FnOnce() -> T) -> T {
        if number < self.submitted.load(Relaxed) {
            return sleep();
        }
        let start = Instant::now();
        while self.was_short.load(Relaxed) && start.elapsed() < SHORT && is_running() {
            std::thread::yield_now();
        }
        let result = sleep();
        self.was_short.store(start.elapsed() < SHORT, Relaxed);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_a_short_wait() -> Patience {
        Patience { was_short: true.into(), ..Patience::default() }
    }

    #[test]
    fn it_sleeps_while_more_work_is_queued() {
        let patience = after_a_short_wait();
        let first = patience.count();
        let _ = patience.count();
        assert_eq!(patience.wait(first, || panic!("it polled"), || 7), 7);
    }

    #[test]
    fn it_gives_up_polling_and_then_sleeps_at_once() {
        let patience = after_a_short_wait();
        assert_eq!(patience.wait(patience.count(), || true, || 7), 7);
        assert_eq!(patience.wait(patience.count(), || panic!("it polled"), || 8), 8);
    }
}
