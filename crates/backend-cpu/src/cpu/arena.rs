//! The values of a pass. Values whose lives do not overlap share a slot.

use weftline_kernels::Result;

use crate::host::Buffer;

/// The floats after a value that a guarded run watches.
const GUARD: usize = 64;

/// A NaN that arithmetic does not make.
const POISON: u32 = 0x7fc5_a5a5;

pub struct Arena {
    slots: Vec<Buffer>,
}

impl Arena {
    /// `sizes` are in floats.
    pub fn new(sizes: &[u64]) -> Result<Self> {
        let slots = sizes.iter().map(|size| Buffer::new(4 * (size + GUARD as u64), "activations"));
        Ok(Self { slots: slots.collect::<Result<_>>()? })
    }

    pub fn get(&self, slot: usize) -> &[f32] {
        self.slots[slot].view()
    }

    /// Takes a slot out, so that it can be written while the others are read.
    pub fn take(&mut self, slot: usize) -> Buffer {
        std::mem::take(&mut self.slots[slot])
    }

    pub fn put_back(&mut self, slot: usize, buffer: Buffer) {
        self.slots[slot] = buffer;
    }

    /// Fills a value of `length` and the floats after it with NaN.
    pub fn poison(&mut self, slot: usize, length: usize) {
        self.slots[slot].view_mut()[..length + GUARD].fill(POISON);
    }

    /// Whether the floats after a value of `length` are as [`Arena::poison`] left them.
    pub fn is_intact(&self, slot: usize, length: usize) -> bool {
        self.slots[slot].view::<u32>()[length..][..GUARD] == [POISON; GUARD]
    }

    pub fn bytes(&self) -> u64 {
        self.slots.iter().map(Buffer::bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_notices_a_write_past_the_value() {
        let mut arena = Arena::new(&[10]).unwrap();
        for (written, intact) in [(6, true), (7, false)] {
            arena.poison(0, 6);
            arena.slots[0].view_mut()[..written].fill(f32::NAN);
            assert_eq!(arena.is_intact(0, 6), intact);
        }
    }
}
