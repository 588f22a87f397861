//! Makes allocations fail on request, so that tests can run out of memory on any device.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// The failure that a test has asked for. By default there is none.
#[derive(Default)]
pub struct Faults {
    /// How many allocations are left, up to and including the one that fails. At 0, none will fail.
    countdown: AtomicU32,
    /// Whether an allocation has been failed since the last call of `take_fired`.
    fired: AtomicBool,
    late: AtomicBool,
}

impl Faults {
    /// Fails the `nth` allocation from now, counting from 1. With `late`, failures show only as late as a browser's.
    pub fn arm(&self, nth: u32, late: bool) {
        self.countdown.store(nth, Relaxed);
        self.late.store(late, Relaxed);
    }

    /// Counts an allocation, and tells whether it must fail.
    pub fn fails_allocation(&self) -> bool {
        let left = self.countdown.load(Relaxed);
        if left > 0 {
            self.countdown.store(left - 1, Relaxed);
            self.fired.fetch_or(left == 1, Relaxed);
        }
        left == 1
    }

    pub fn take_fired(&self) -> bool {
        self.fired.swap(false, Relaxed)
    }

    pub fn are_late(&self) -> bool {
        self.late.load(Relaxed)
    }
}
