//! A blob that is being downloaded: its bytes so far, their running hash, and the version of the file that they
//! belong to.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::PathBuf;

use crate::cache::{create_parent, remove_file};
use crate::error::AtPath;
use crate::listing::ListedFile;
use crate::{Error, Hasher, Result};

/// The most bytes that are read between two calls of the progress callback.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

pub(crate) struct PartialBlob<'a> {
    entry: &'a ListedFile,
    blob: PathBuf,
    path: PathBuf,
    version_path: PathBuf,
    file: File,
    hash: Option<Hasher>,
    pub len: u64,
    /// The server's ETag or date for the bytes so far.
    pub version: Option<String>,
}

impl<'a> PartialBlob<'a> {
    /// Opens what an earlier try left of `blob`, and hashes it. No other download may write to `blob`.
    pub fn open(
        blob: PathBuf,
        entry: &'a ListedFile,
        report: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<Self> {
        let path = blob.with_extension("incomplete");
        let version_path = blob.with_extension("version.incomplete");
        create_parent(&path)?;
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path).at(&path)?;
        let version = fs::read_to_string(&version_path).ok();
        let version = version.filter(|text| !text.is_empty() && !text.contains(char::is_control));
        let hash = Hasher::new(entry.check, entry.size);
        let mut partial = Self { entry, blob, path, version_path, file, hash, len: 0, version };
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            match partial.file.read(&mut buffer).at(&partial.path)? {
                0 => break,
                count => partial.record(&buffer[..count]),
            }
            report(partial.len.min(entry.size))?;
        }
        if partial.len > entry.size {
            partial.restart(None)?;
        }
        Ok(partial)
    }

    /// Whether resuming is safe, which it is if the hash or the server would notice a mix of two versions of
    /// the file.
    pub fn can_resume(&self) -> bool {
        self.len > 0 && (self.hash.is_some() || self.version.is_some())
    }

    /// Discards the bytes so far. The bytes that follow belong to `version`.
    pub fn restart(&mut self, version: Option<&str>) -> Result<()> {
        self.file.set_len(0).and_then(|()| self.file.rewind()).at(&self.path)?;
        self.hash = Hasher::new(self.entry.check, self.entry.size);
        self.len = 0;
        self.version = version.map(String::from);
        fs::write(&self.version_path, version.unwrap_or_default()).at(&self.version_path)
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).at(&self.path)?;
        self.record(bytes);
        Ok(())
    }

    /// Adds bytes that are in the file to its length and its hash.
    fn record(&mut self, bytes: &[u8]) {
        self.len += bytes.len() as u64;
        if let Some(hash) = &mut self.hash {
            hash.update(bytes);
        }
    }

    /// Puts the file in place if its hash is right, and deletes it if not.
    pub fn finish(self) -> Result<()> {
        self.file.sync_all().at(&self.path)?;
        drop(self.file);
        let wrong = self.hash.map(Hasher::finish).filter(|actual| *actual != self.entry.blob);
        remove_file(&self.version_path)?;
        let Some(actual) = wrong else { return fs::rename(&self.path, &self.blob).at(&self.blob) };
        remove_file(&self.path)?;
        Err(Error::Corrupt { file: self.entry.path.clone(), expected: self.entry.blob.clone(), actual })
    }
}
