//! An output buffer that many tasks write at once.

use std::marker::PhantomData;

/// A mutable slice that tasks share by taking parts that do not overlap.
pub struct DisjointSlice<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: each element is reached by one thread at a time, as `part` requires.
unsafe impl<T: Send> Sync for DisjointSlice<'_, T> {}

impl<'a, T> DisjointSlice<'a, T> {
    pub fn new(all: &'a mut [T]) -> Self {
        Self { start: all.as_mut_ptr(), length: all.len(), borrow: PhantomData }
    }

    /// The `length` elements from `start` on.
    ///
    /// # Safety
    /// No other part that is in use may overlap this one.
    #[allow(clippy::mut_from_ref, reason = "tasks get mutable parts through a shared reference")]
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, length: usize) -> &mut [T] {
        assert!(start <= self.length && length <= self.length - start);
        // SAFETY: the part is within the borrowed slice, and the caller guarantees that nothing else uses it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
