//! Memory that is aligned for SIMD, and whose allocation can fail.

use bytemuck::Pod;
use weftline_kernels::{Error, Result};

const CACHE_LINE: usize = 64;

/// Bytes that begin as zeros, on a cache line. The system maps them when they are first written.
#[derive(Debug, Default)]
pub enum Buffer {
    #[default]
    Empty,
    /// One cache line longer than the contents, which begin at `start`.
    Heap { bytes: Vec<u8>, start: usize },
    #[cfg(target_os = "linux")]
    Mapped(memmap2::MmapMut),
}

impl Buffer {
    /// `what` names the contents in an error.
    pub fn new(length: u64, what: &str) -> Result<Self> {
        let allocate = || {
            let bytes =
                bytemuck::try_zeroed_vec(usize::try_from(length).ok()?.checked_add(CACHE_LINE)?).ok()?;
            Some(Self::Heap { start: <[u8]>::as_ptr(&bytes).addr().wrapping_neg() % CACHE_LINE, bytes })
        };
        allocate().ok_or_else(|| Error::OutOfMemory(format!("{what} ({length} bytes)")))
    }

    /// For memory that is filled and then streamed through: fewer pages mean fewer misses in the TLB.
    pub fn in_huge_pages(length: u64, what: &str) -> Result<Self> {
        #[cfg(target_os = "linux")]
        if let Ok(length @ 1..) = usize::try_from(length)
            && let Ok(map) = memmap2::MmapMut::map_anon(length)
        {
            // It is only advice, and small pages work too.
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
