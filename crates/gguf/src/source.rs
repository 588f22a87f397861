use std::borrow::Cow;
use std::io;
use std::ops::Range;

pub use bounds::{BoxFuture, MaybeSend, MaybeSync};

#[cfg(not(target_arch = "wasm32"))]
mod bounds {
    /// A boxed future, which is `Send` everywhere but in a browser.
    pub type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;
    /// `Send`, except in a browser, where handles cannot leave their thread.
    pub trait MaybeSend: Send {}
    impl<T: Send> MaybeSend for T {}
    /// `Sync`, except in a browser.
    pub trait MaybeSync: Sync {}
    impl<T: Sync> MaybeSync for T {}
}

#[cfg(target_arch = "wasm32")]
mod bounds {
    /// A boxed future, which is `Send` everywhere but in a browser.
    pub type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + 'a>>;
    /// `Send`, except in a browser, where handles cannot leave their thread.
    pub trait MaybeSend {}
    impl<T> MaybeSend for T {}
    /// `Sync`, except in a browser.
    pub trait MaybeSync {}
    impl<T> MaybeSync for T {}
}

/// The bytes of one file, fetched on demand.
pub trait Source: MaybeSend + MaybeSync {
    /// The length of the file in bytes.
    fn size(&self) -> u64;

    /// Exactly the bytes in `range`.
    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>>;

    /// The whole file, if reading it costs no copy.
    fn as_slice(&self) -> Option<&[u8]> {
        None
    }

    /// A hint that `range` will not be read again, so need not stay in memory.
    fn release(&self, _range: Range<u64>) {}
}

fn borrow(bytes: &[u8], range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>> {
    let index = |offset: u64| usize::try_from(offset).unwrap_or(usize::MAX);
    let found = bytes.get(index(range.start)..index(range.end));
    Box::pin(std::future::ready(found.map(Cow::Borrowed).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())))
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>> {
        borrow(self, range)
    }

    fn as_slice(&self) -> Option<&[u8]> {
        Some(self)
    }
}

/// A local file, mapped into memory. It must not be changed while it is open.
#[cfg(not(target_arch = "wasm32"))]
pub struct MappedFile(memmap2::Mmap);

#[cfg(not(target_arch = "wasm32"))]
#[allow(unsafe_code, reason = "the memory map")]
impl MappedFile {
    /// Maps the file at `path`.
    pub fn open(path: impl AsRef<std::path::Path>) -> crate::Result<Self> {
        let map = || {
            // Opening a pipe would wait for its writer.
            let file = match std::fs::metadata(&path)? {
                kind if kind.is_file() => std::fs::File::open(&path)?,
                kind if kind.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
                _ => return Err(io::Error::other("it is a pipe or a device; save the model to a file")),
            };
            // SAFETY: the map is read-only, and the type's contract forbids changing the file meanwhile.
            unsafe { memmap2::Mmap::map(&file) }
        };
        map().map(Self).map_err(|cause| crate::Error::Open { path: path.as_ref().into(), cause })
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Source for MappedFile {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>> {
        borrow(&self.0, range)
    }

    fn as_slice(&self) -> Option<&[u8]> {
        Some(&self.0)
    }

    #[cfg(unix)]
    #[allow(unsafe_code, reason = "the memory map")]
    fn release(&self, range: Range<u64>) {
        if range.start < range.end && range.end <= self.size() {
            let (start, length) = (range.start as usize, (range.end - range.start) as usize);
            // SAFETY: the map is read-only and backed by the file, so dropped pages read back unchanged.
            // The advice is only a hint, so its failure does not matter.
            let _ =
                unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, length) };
        }
    }
}
