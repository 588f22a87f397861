//! Where the lines of `ask` go: standard output, a stream, or a file that no other run may write.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use same_file::Handle;

use crate::overwrite::ExistingFile;
use crate::progress::explain_wait;

/// What to do with an output file that already holds something.
#[derive(Clone, Copy, PartialEq)]
pub enum IfExists {
    Refuse,
    Replace,
    Resume,
}

/// The destination of a run's lines.
pub enum Sink {
    /// There is no `--output`.
    Stdout,
    /// `--output` names a device, a pipe or a standard stream, where writing replaces nothing.
    Stream { writer: Box<dyn Write>, path: PathBuf },
    /// `--output` names a regular file.
    File(OutputFile),
}

impl Sink {
    /// Opens the `--output` at `path`, without changing its contents.
    pub fn open(path: &Path, if_exists: IfExists) -> Result<Self> {
        let is_regular = match path.metadata() {
            Ok(metadata) => metadata.is_file(),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if if_exists == IfExists::Resume {
            if !is_regular {
                bail!("cannot resume {}, since it is not a regular file", path.display());
            }
            return OutputFile::open(path, if_exists).map(Self::File);
        }
        // `/dev/stdout` is a regular file when the shell has redirected it to one.
        let writer: Box<dyn Write> = match ExistingFile::at(path) {
            Some(file) if file.is_stdout() => Box::new(io::stdout()),
            Some(file) if file.is_stderr() => Box::new(io::stderr()),
            _ if is_regular => return OutputFile::open(path, if_exists).map(Self::File),
            _ => {
                let waiting = format!("waiting for a reader of {}", path.display());
                let stream = explain_wait(&waiting, || File::options().write(true).open(path));
                Box::new(stream.with_context(|| cannot_write(path))?)
            }
        };
        Ok(Self::Stream { writer, path: path.to_owned() })
    }
}

/// A regular output file, locked for as long as this run lasts.
///
/// Some network file systems have no locks, or keep them on one machine. So every change first checks that the
/// file is as long as this run left it, and of two runs the one that falls behind stops.
pub struct OutputFile {
    file: File,
    path: PathBuf,
    /// The file's length when this run opened it or last changed it.
    length: u64,
    /// Whether to delete the file if the run ends before its first line.
    delete_if_empty: bool,
}

impl OutputFile {
    fn open(path: &Path, if_exists: IfExists) -> Result<Self> {
        let cannot = || cannot_write(path);
        let is_new = path.symlink_metadata().is_err();
        let mut options = File::options();
        options.read(if_exists == IfExists::Resume).write(true).create(true).truncate(false);
        let file = options.open(path).with_context(cannot)?;
        let is_locked = match file.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => return Err(busy(path)),
            Err(TryLockError::Error(_)) => false,
        };
        // The run that held the lock a moment ago may have deleted the empty file.
        let handle = file.try_clone().and_then(Handle::from_file).with_context(cannot)?;
        if !path.exists() || Handle::from_path(path).is_ok_and(|current| current != handle) {
            return Err(busy(path));
        }
        let length = file.metadata().with_context(cannot)?.len();
        if length > 0 && if_exists == IfExists::Refuse {
            bail!("{} already exists; add --resume to continue it, or --force to replace it", path.display());
        }
        Ok(Self { file, path: path.to_owned(), length, delete_if_empty: is_new && is_locked })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The file's lines from its start, each with its line end if it has one.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
        let cannot = || format!("cannot read {}", self.path.display());
        let mut reader = BufReader::new(&self.file);
        reader.rewind().with_context(cannot)?;
        Ok(std::iter::from_fn(move || {
            let mut line = Vec::new();
            match reader.read_until(b'\n', &mut line).with_context(cannot) {
                Ok(0) => None,
                Ok(_) => Some(Ok(line)),
                Err(error) => Some(Err(error)),
            }
        }))
    }

    /// Keeps only the first `length` bytes.
    pub fn truncate(&mut self, length: u64) -> Result<()> {
        self.check_unchanged()?;
        if length < self.length {
            self.file.set_len(length).with_context(|| cannot_write(&self.path))?;
            self.length = length;
        }
        Ok(())
    }

    pub fn append(&mut self, text: &str) -> Result<()> {
        self.check_unchanged()?;
        self.delete_if_empty = false;
        self.file.seek(SeekFrom::Start(self.length)).with_context(|| cannot_write(&self.path))?;
        self.file.write_all(text.as_bytes()).with_context(|| cannot_write(&self.path))?;
        self.length += text.len() as u64;
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        let length = self.file.metadata().with_context(|| cannot_write(&self.path))?.len();
        if length == self.length { Ok(()) } else { Err(busy(&self.path)) }
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.delete_if_empty && self.file.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            // An empty file that stays does no harm, since the next run may write to it.
            drop(fs::remove_file(&self.path));
        }
    }
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn busy(path: &Path) -> anyhow::Error {
    anyhow::anyhow!(
        "another process is writing {}; let it finish, or choose another --output",
        path.display()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_locks_the_run_that_falls_behind_stops() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.jsonl");
        let open_unlocked = || {
            let output = OutputFile::open(&path, IfExists::Resume).unwrap();
            output.file.unlock().unwrap();
            output
        };
        let mut first = open_unlocked();
        let mut second = open_unlocked();
        first.append("one\n").unwrap();
        assert!(second.append("other\n").unwrap_err().to_string().contains("another process"));
        assert!(second.truncate(0).is_err());
        first.append("two\n").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "one\ntwo\n");
    }
}
