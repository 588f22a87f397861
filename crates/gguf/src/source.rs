//! The trait for anything that can supply byte ranges of a model file: memory, a local file or HTTP.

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

    /// Reads exactly the bytes in `range`.
    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>>;

    /// The whole file, if it is already in memory.
    fn as_slice(&self) -> Option<&[u8]> {
        None
    }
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
