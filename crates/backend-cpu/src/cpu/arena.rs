//! The buffers that hold the activations of a pass. Values whose lifetimes do not overlap share a buffer.

use weftline_kernels::Result;

use crate::host::Buffer;

/// The number of floats after a value that `CpuOptions::guard_bytes` watches.
const GUARD: usize = 64;

/// A NaN whose bits arithmetic never produces.
const POISON: u32 = 0x7fc5_a5a5;

pub struct Arena {
    buffers: Vec<Buffer>,
}

impl Arena {
    /// Allocates a buffer for each of `sizes`, which are in floats.
    pub fn new(sizes: &[u64]) -> Result<Self> {
        let buffers = sizes.iter().map(|size| Buffer::new(4 * (size + GUARD as u64), "activations"));
        Ok(Self { buffers: buffers.collect::<Result<_>>()? })
    }

    pub fn get(&self, index: usize) -> &[f32] {
        self.buffers[index].view()
    }

    /// Takes a buffer out of the arena, so that it can be written while the others are read.
    pub fn take(&mut self, index: usize) -> Buffer {
        std::mem::take(&mut self.buffers[index])
    }

    pub fn put_back(&mut self, index: usize, buffer: Buffer) {
        self.buffers[index] = buffer;
    }

    /// Fills a value of `length` floats, and the guard after it, with NaN.
    pub fn poison(&mut self, index: usize, length: usize) {
        self.buffers[index].view_mut()[..length + GUARD].fill(POISON);
    }

    /// Whether the guard after a value of `length` floats is as [`Arena::poison`] left it.
    pub fn is_intact(&self, index: usize, length: usize) -> bool {
        self.buffers[index].view::<u32>()[length..][..GUARD] == [POISON; GUARD]
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.iter().map(Buffer::bytes).sum()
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
            arena.buffers[0].view_mut()[..written].fill(f32::NAN);
            assert_eq!(arena.is_intact(0, 6), intact);
        }
    }
}
