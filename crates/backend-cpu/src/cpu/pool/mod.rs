//! The threads that a runner computes on.
//!
//! A job is a number of tasks. Each thread begins on its own contiguous share, so that it streams through
//! memory, and then takes what is left of the others'. The caller works too, and waits only for tasks that
//! were begun: a thread that has lost its core to another process holds nothing up until it has a task.
#![allow(unsafe_code, reason = "tasks borrow from the caller's stack")]

mod disjoint;
mod signal;
mod team;

pub use disjoint::Disjoint;
pub use team::{Member, Team};

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize, Ordering::*};
use std::thread::JoinHandle;

use weftline_kernels::{Error, Result};

use crate::host::Buffer;
use signal::Signal;

/// The floats of scratch space that each task may use. They hold whatever the last task left.
pub const SCRATCH: usize = 48 * 1024;

/// Rowwise work on fewer values than this is not worth handing to another core.
const GRAIN: usize = 16 * 1024;

struct Job<'a> {
    tasks: usize,
    task: &'a (dyn Fn(usize, &mut [f32]) + Sync),
}

/// On a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Shared {
    /// Valid from before any task can be claimed until `unfinished` is zero.
    job: AtomicPtr<Job<'static>>,
    /// Changes for each job.
    epoch: AtomicUsize,
    closed: AtomicBool,
    panicked: AtomicBool,
    /// For each thread's share, its tasks that nobody has claimed; not positive if there are none.
    unclaimed: Vec<Padded<AtomicIsize>>,
    unfinished: Padded<AtomicUsize>,
    started: Padded<Signal>,
    finished: Padded<Signal>,
}

impl Shared {
    fn share_start(&self, tasks: usize, thread: usize) -> usize {
        (tasks * thread).div_ceil(self.unclaimed.len())
    }

    fn work(&self, thread: usize, scratch: &mut [f32]) {
        let mut done = 0;
        for share in (thread..self.unclaimed.len()).chain(0..thread) {
            let unclaimed = &self.unclaimed[share].0;
            while unclaimed.load(Relaxed) > 0
                && let left @ 1.. = unclaimed.fetch_sub(1, Acquire)
            {
                // SAFETY: this thread holds a claim, and `Pool::run` keeps the job until all are reported.
                let job = unsafe { &*self.job.load(Relaxed) };
                let index = self.share_start(job.tasks, share + 1) - left as usize;
                if catch_unwind(AssertUnwindSafe(|| (job.task)(index, scratch))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 && self.unfinished.0.fetch_sub(done, SeqCst) == done {
            self.finished.0.notify();
        }
    }

    fn serve(&self, thread: usize, mut scratch: Buffer) {
        let mut seen = 0;
        while !self.closed.load(SeqCst) {
            self.work(thread, scratch.view_mut());
            self.started.0.wait_until(|| self.epoch.load(SeqCst) != seen);
            seen = self.epoch.load(SeqCst);
        }
    }

    fn announce(&self) {
        self.epoch.fetch_add(1, SeqCst);
        self.started.0.notify();
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Buffer,
}

impl Pool {
    /// `threads` includes the caller's.
    pub fn new(threads: usize) -> Result<Self> {
        let scratch = || Buffer::new(4 * SCRATCH as u64, "a thread's scratch space");
        let unclaimed = (0..threads).map(|_| Padded::default()).collect();
        let shared = Arc::new(Shared { unclaimed, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), scratch: scratch()? };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let scratch = scratch()?;
            let builder = std::thread::Builder::new().name(format!("weftline-cpu-{thread}"));
            pool.workers.push(builder.spawn(move || shared.serve(thread, scratch)).map_err(|error| {
                Error::Device(format!("thread {thread} of {threads} did not start ({error}); use fewer"))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.unclaimed.len()
    }

    /// Calls `task` once with each index below `tasks`, and with its thread's scratch space.
    pub fn run(&mut self, tasks: usize, task: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let shared = &*self.shared;
        let scratch = self.scratch.view_mut();
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|index| task(index, scratch));
        }
        let job = Job { tasks, task };
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        for (thread, unclaimed) in shared.unclaimed.iter().enumerate() {
            let share = shared.share_start(tasks, thread + 1) - shared.share_start(tasks, thread);
            unclaimed.0.store(share as isize, Release);
        }
        shared.announce();
        shared.work(0, scratch);
        shared.finished.0.wait_until(|| shared.unfinished.0.load(SeqCst) == 0);
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }

    /// Calls `task` with the index and contents of each run of `length` in `all`. The last may be shorter.
    pub fn chunks<T: Send>(
        &mut self,
        all: &mut [T],
        length: usize,
        task: impl Fn(usize, &mut [T], &mut [f32]) + Sync,
    ) {
        let total = all.len();
        let all = Disjoint::new(all);
        self.run(total.div_ceil(length), &|index, scratch| {
            // SAFETY: each index comes once, and their runs do not overlap.
            task(index, unsafe { all.part(index * length, length.min(total - index * length)) }, scratch);
        });
    }

    /// Calls `task` with the index and contents of each row of `all`; on this thread if they are few.
    pub fn rows<T: Send>(&mut self, all: &mut [T], width: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let rows = (4 * GRAIN / size_of::<T>()).div_ceil(width);
        self.chunks(all, rows * width, |index, chunk, _| {
            chunk.chunks_mut(width).zip(index * rows..).for_each(|(row, index)| task(index, row));
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.shared.announce();
        // A worker catches its tasks' panics, so joining it cannot fail.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = Pool::new(5).unwrap();
        for round in 0..2000 {
            let mut counts = vec![0; round % 67];
            pool.chunks(&mut counts, 1, |index, count, _| count[0] += index + 1);
            assert!(counts.iter().copied().eq(1..=round % 67));
            if round % 200 == 0 {
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        }
    }

    #[test]
    fn idle_workers_sleep() {
        let mut pool = Pool::new(4).unwrap();
        pool.run(9, &|_, _| ());
        let all_sleep = |_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            pool.shared.started.0.sleepers() == 3
        };
        assert!((0..6000).any(all_sleep));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = Pool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|index, _| assert_ne!(index, 7)))).is_err());
        let mut marks = [false; 9];
        pool.chunks(&mut marks, 2, |_, marks, _| marks.fill(true));
        assert_eq!(marks, [true; 9]);
    }

    #[test]
    fn dropping_joins_the_workers() {
        let pool = Pool::new(4).unwrap();
        let shared = Arc::downgrade(&pool.shared);
        drop(pool);
        assert_eq!(shared.strong_count(), 0);
    }
}
