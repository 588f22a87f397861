//! An allocator that counts how much memory each thread holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The most bytes that [`capped`] allows.
const CAP: isize = 1_000_000_000;
/// Allocations beyond this fail in a capped thread, so that a failing test cannot exhaust the machine's memory.
const CEILING: isize = 4 * CAP;

/// Bytes that a thread has allocated since a measurement began.
#[derive(Clone, Copy, Default)]
struct Usage {
    held: isize,
    peak: isize,
}

thread_local! {
    /// The thread's usage while [`peak_bytes`] is measuring it.
    static USAGE: Cell<Option<Usage>> = const { Cell::new(None) };
}

/// Runs `work`, and asserts that this thread never held 1 GB more than before.
#[track_caller]
pub fn capped<T>(work: impl FnOnce() -> T) -> T {
    let (result, peak) = peak_bytes(work);
    assert!(peak < CAP as usize, "it held {peak} bytes at once");
    result
}

/// Runs `work`, and returns its result and the most bytes that this thread held beyond what it held before.
pub fn peak_bytes<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let outer = USAGE.replace(Some(Usage::default()));
    let result = work();
    let usage = USAGE.replace(outer).unwrap_or_default();
    (result, usage.peak as usize)
}

/// Counts a change in the bytes held, and returns whether the total stays below the ceiling.
fn grant(change: isize) -> bool {
    let Some(Usage { held, peak }) = USAGE.get() else { return true };
    let wanted = held.saturating_add(change);
    let is_granted = wanted < CEILING;
    USAGE.set(Some(Usage { held: if is_granted { wanted } else { 0 }, peak: peak.max(wanted) }));
    is_granted
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code, reason = "an allocator is the only way to see allocations")]
// SAFETY: every call either fails with a null pointer or goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        if grant(layout.size() as isize) { unsafe { System.alloc(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !grant(size as isize - layout.size() as isize) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are the same, and the pointer came from `System`.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        grant(-(layout.size() as isize));
        // SAFETY: the pointer came from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}
