//! Memory that is aligned for SIMD, and whose allocation can fail.

use bytemuck::Pod;
use weftline_kernels::{Error, Result};

const CACHE_LINE: usize = 64;

/// Bytes that begin as zeros, on a cache line. The system maps them when they are first written.
#[derive(Debug, Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    length: usize,
}

impl Buffer {
    /// `what` names the contents in an error.
    pub fn new(length: u64, what: &str) -> Result<Self> {
        let allocate = || {
            let length = usize::try_from(length).ok()?;
            let bytes: Vec<u8> = bytemuck::try_zeroed_vec(length.checked_add(CACHE_LINE)?).ok()?;
            Some(Self { start: bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE, bytes, length })
        };
        allocate().ok_or_else(|| Error::OutOfMemory(format!("{what} ({length} bytes)")))
    }

    pub fn bytes(&self) -> u64 {
        self.length as u64
    }

    pub fn view<T: Pod>(&self) -> &[T] {
        match self.length {
            0 => &[],
            length => bytemuck::cast_slice(&self.bytes[self.start..][..length]),
        }
    }

    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        match self.length {
            0 => &mut [],
            length => bytemuck::cast_slice_mut(&mut self.bytes[self.start..][..length]),
        }
    }
}

/// The bytes that this process could still use, if known.
pub fn available_memory() -> Option<u64> {
    None
}
