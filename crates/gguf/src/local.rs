//! The [`Source`] for a file on this machine.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use futures_channel::oneshot;

use crate::{BoxFuture, Error, Result, Source};

/// A read of at least this many bytes runs on a background thread, so that the caller can work meanwhile.
const BACKGROUND_READ_BYTES: usize = 1 << 20;
/// A long read is divided among threads, each of which copies at least this many bytes.
const BYTES_PER_THREAD: usize = 4 << 20;

/// A local file. Once the file has been truncated or overwritten, every read fails.
///
/// The file is not memory-mapped, because touching a mapped page of a truncated file kills the process
/// (SIGBUS).
#[derive(Debug)]
pub struct LocalFile(Arc<OpenFile>);

/// The state that a [`LocalFile`] shares with its background reads.
#[derive(Debug)]
struct OpenFile {
    file: File,
    path: PathBuf,
    /// The state of the file when it was opened.
    stamp: FileStamp,
    threads: usize,
}

/// The attributes that change when a file is written to.
#[derive(Debug, PartialEq)]
struct FileStamp {
    size: u64,
    modified: Option<SystemTime>,
}

impl FileStamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { size: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl LocalFile {
    /// Opens the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            // Opening a pipe would wait for its writer.
            let file = match fs::metadata(path)? {
                kind if kind.is_file() => File::open(path)?,
                kind if kind.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
                _ => return Err(io::Error::other("it is a pipe or a device; save the model to a file")),
            };
            let threads = thread::available_parallelism().map_or(1, usize::from);
            Ok(Self(Arc::new(OpenFile { stamp: FileStamp::of(&file)?, file, path: path.into(), threads })))
        };
        open().map_err(|cause| Error::Open { path: path.into(), cause })
    }

    async fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        if range.start > range.end || range.end > self.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let length = usize::try_from(range.end - range.start).map_err(io::Error::other)?;
        if length < BACKGROUND_READ_BYTES {
            return self.0.read_unchanged(range.start, length);
        }
        // The read gets a thread of its own, because a caller that blocks on it could starve a shared pool.
        let (sender, receiver) = oneshot::channel();
        let file = self.0.clone();
        thread::Builder::new().name("weftline-read".into()).spawn(move || {
            // Sending fails only if the caller has abandoned the read.
            let _ = sender.send(file.read_unchanged(range.start, length));
        })?;
        receiver.await.map_err(io::Error::other)?
    }
}

impl OpenFile {
    /// Reads `length` bytes from `offset` on, and fails if the file has changed since it was opened.
    fn read_unchanged(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        // Zeroing takes longer than reading a cached file, so it too belongs on the background thread.
        let mut bytes = vec![0; length];
        let outcome = self.fill(&mut bytes, offset);
        // Checking afterwards also catches a change during the read.
        if FileStamp::of(&self.file)? != self.stamp {
            return Err(io::Error::other("it was changed while in use; try again once it has been written"));
        }
        outcome.map(|()| bytes)
    }

    /// Fills `bytes` from `offset` on, using several threads. One thread cannot copy weights as fast as a
    /// backend accepts them.
    fn fill(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let share = bytes.len().div_ceil(self.threads).max(BYTES_PER_THREAD);
        let (own, rest) = bytes.split_at_mut(share.min(bytes.len()));
        thread::scope(|scope| {
            let mut readers = Vec::new();
            for (index, part) in rest.chunks_mut(share).enumerate() {
                let start = offset + ((index + 1) * share) as u64;
                let read = move || read_exact_at(&self.file, part, start);
                readers.push(thread::Builder::new().spawn_scoped(scope, read)?);
            }
            read_exact_at(&self.file, own, offset)?;
            for reader in readers {
                reader.join().expect("reading does not panic")?;
            }
            Ok(())
        })
    }
}

impl Source for LocalFile {
    fn size(&self) -> u64 {
        self.0.stamp.size
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>> {
        let with_path = |cause: io::Error| {
            io::Error::new(cause.kind(), format!("cannot read {}: {cause}", self.0.path.display()))
        };
        Box::pin(async move { self.read_range(range).await.map(Cow::Owned).map_err(with_path) })
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}
