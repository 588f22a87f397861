//! Downloads on a file system that has no file locks, such as some network and cluster file systems.
//!
//! Without locks, a download cannot tell whether another is running. So each download writes to a file of its
//! own, `blobs/HASH-RANDOM.incomplete`, which starts as a copy of what an earlier download left.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use crate::cache::{RepoCache, children, create_parent, has_size, remove_file};
use crate::download::{FileDownload, ReportBytes};
use crate::error::AtPath;
use crate::listing::ListedFile;
use crate::{HashKind, Result};

/// Downloads a file to its blob, while other processes may be doing the same.
pub(crate) fn download(cache: &RepoCache, download: &FileDownload, report: ReportBytes) -> Result<()> {
    let entry = &download.entry;
    let blob = cache.blob(&entry.blob);
    let own_file = start_own_file(cache, entry)?;
    let own_blob = own_file.with_extension("");
    let result = download.download(&own_blob, report).and_then(|()| fs::rename(&own_blob, &blob).at(&blob));
    if !has_size(&blob, entry.size) {
        // Stopped downloads share one name, so that their files do not pile up. A damaged file is gone already.
        drop(fs::rename(&own_file, cache.blob(&format!("{}-stopped.incomplete", entry.blob))));
        return result;
    }
    // The blob is whole, even if this download failed because another one finished first and deleted its file.
    for path in unfinished_files(cache, entry)? {
        // Windows cannot always delete a file that another download has open. That download deletes it.
        drop(remove_file(&path));
    }
    Ok(())
}

/// Creates this download's `.incomplete` file, as a copy of the longest one that there is.
fn start_own_file(cache: &RepoCache, entry: &ListedFile) -> Result<PathBuf> {
    let folder = cache.blob("");
    let length = |path: &PathBuf| path.metadata().map_or(0, |file| file.len());
    let longest = unfinished_files(cache, entry)?.into_iter().max_by_key(length);

    create_parent(&cache.blob(&entry.blob))?;
    let prefix = format!("{}-", entry.blob);
    let created = tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(".incomplete")
        .make_in(&folder, |path| File::create_new(path));
    let mut own = created.at(&folder)?;
    // Only a hash would show that the other file was rewritten during the copy.
    if entry.check != HashKind::None
        && let Some(mut earlier) = longest.and_then(|path| File::open(path).ok())
    {
        io::copy(&mut earlier, own.as_file_mut()).at(own.path())?;
    }
    let (_, path) = own.keep().map_err(|failure| failure.error).at(&folder)?;
    Ok(path)
}

/// The `.incomplete` files of all downloads of this entry, running or not.
fn unfinished_files(cache: &RepoCache, entry: &ListedFile) -> Result<Vec<PathBuf>> {
    let mut names = children(&cache.blob(""))?;
    names.retain(|name| name.starts_with(&entry.blob) && name.ends_with(".incomplete"));
    Ok(names.iter().map(|name| cache.blob(name)).collect())
}
