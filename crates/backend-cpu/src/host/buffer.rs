//! Memory that is aligned for SIMD, and whose allocation can fail.

use bytemuck::Pod;
use weftline_kernels::{Error, Result};

const CACHE_LINE: usize = 64;

/// Zeroed bytes that are aligned to a cache line. The operating system maps each page when it is first written.
#[derive(Debug, Default)]
pub enum Buffer {
    #[default]
    Empty,
    /// `bytes` is one cache line longer than the contents, which begin at `start`.
    Heap { bytes: Vec<u8>, start: usize },
    #[cfg(target_os = "linux")]
    Mapped(memmap2::MmapMut),
}

impl Buffer {
    /// Allocates `length` bytes. `what` names the contents in an error.
    pub fn new(length: u64, what: &str) -> Result<Self> {
        Self::on_heap(length).ok_or_else(|| Error::OutOfMemory(format!("{what} ({length} bytes)")))
    }

    fn on_heap(length: u64) -> Option<Self> {
        let padded_length = usize::try_from(length).ok()?.checked_add(CACHE_LINE)?;
        let bytes: Vec<u8> = bytemuck::try_zeroed_vec(padded_length).ok()?;
        let start = bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Some(Self::Heap { bytes, start })
    }

    /// Allocates in huge pages on Linux, for memory that is filled and then streamed through. Fewer pages cause
    /// fewer TLB misses.
    pub fn in_huge_pages(length: u64, what: &str) -> Result<Self> {
        #[cfg(target_os = "linux")]
        if let Ok(length @ 1..) = usize::try_from(length)
            && let Ok(map) = memmap2::MmapMut::map_anon(length)
        {
            // The kernel may refuse the advice, and small pages work too.
            let _ = map.advise(memmap2::Advice::HugePage);
            return Ok(Self::Mapped(map));
        }
        Self::new(length, what)
    }

    pub fn bytes(&self) -> u64 {
        self.view::<u8>().len() as u64
    }

    #[inline]
    pub fn view<T: Pod>(&self) -> &[T] {
        match self {
            Self::Empty => &[],
            Self::Heap { bytes, start } => bytemuck::cast_slice(&bytes[*start..][..bytes.len() - CACHE_LINE]),
            #[cfg(target_os = "linux")]
            Self::Mapped(map) => bytemuck::cast_slice(map),
        }
    }

    #[inline]
    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        match self {
            Self::Empty => &mut [],
            Self::Heap { bytes, start } => {
                let length = bytes.len() - CACHE_LINE;
                bytemuck::cast_slice_mut(&mut bytes[*start..][..length])
            }
            #[cfg(target_os = "linux")]
            Self::Mapped(map) => bytemuck::cast_slice_mut(map),
        }
    }
}
