//! Deletes models from the cache, together with the blobs that nothing else uses.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::{Lock, RepoCache, children, files_under, remove_file};
use crate::error::AtPath;
use crate::reference::{MAIN, Source};
use crate::select::gguf;
use crate::{Error, Result, inventory};

/// Deletes the model or repository that `source` names from the cache at `root`. Returns the bytes freed.
pub(crate) fn remove(root: &Path, source: &Source) -> Result<u64> {
    let cache = RepoCache::of(root, source);
    let blobs = children(&cache.blob(""))?;
    let unfinished: BTreeSet<_> = blobs.iter().filter_map(|name| Some(name.split_once('.')?.0)).collect();
    let locks = unfinished.iter().map(|blob| cache.try_lock(blob)).collect::<Result<Vec<_>>>()?;
    if locks.iter().any(|lock| matches!(lock, Lock::Busy)) {
        return Err(Error::Busy { reference: source.to_string() });
    }

    let to_delete = match source.wanted() {
        Some(wanted) => files_of_quant(&cache, source.name(), wanted)?,
        None => paths_under(&cache.folder)?,
    };
    if !cache.folder.is_dir() || (to_delete.is_empty() && source.wanted().is_some()) {
        return Err(Error::NotCached { reference: source.to_string() });
    }
    let mut freed = delete_with_content(root, &to_delete)?;
    let is_bare = files_under(&cache.folder.join("snapshots"))?.is_empty() && unfinished.is_empty();
    if source.wanted().is_none() || is_bare {
        freed += delete_with_content(root, &paths_under(&cache.folder)?)?;
        fs::remove_dir_all(&cache.folder).at(&cache.folder)?;
    }
    Ok(freed)
}

/// The snapshot files, in every revision, of the one model that `wanted` names.
fn files_of_quant(cache: &RepoCache, repo: &str, wanted: &str) -> Result<Vec<PathBuf>> {
    let commits = cache.commits(MAIN)?;
    let snapshots: Vec<_> = commits.iter().map(|commit| cache.snapshot(commit)).collect();
    let names = snapshots.iter().map(|snapshot| files_under(snapshot)).collect::<Result<Vec<_>>>()?.concat();
    let listed: Vec<_> = commits.iter().flat_map(|commit| cache.listed_names(commit)).collect();
    let all = inventory::present_ggufs(repo, &names, &listed);
    let fits = gguf::matching(&all, wanted);
    if fits.len() > 1 {
        let choices = fits.iter().map(|model| model.label(&all).into()).collect();
        return Err(Error::Ambiguous { repo: repo.into(), choices });
    }
    let files = fits.iter().flat_map(|model| &model.files);
    let paths = files.flat_map(|file| snapshots.iter().map(move |snapshot| snapshot.join(file)));
    Ok(paths.filter(|path| path.is_file()).collect())
}

/// Deletes `files`, and each blob in the cache that they link to and that no other snapshot links to.
///
/// The Python client shares large blobs between repositories, so the snapshots of every repository are checked.
fn delete_with_content(root: &Path, files: &[PathBuf]) -> Result<u64> {
    let mut unused = BTreeSet::new();
    let mut freed = 0;
    for file in files.iter().filter(|file| file.is_symlink()) {
        unused.insert(file.canonicalize().at(file)?);
    }
    for file in files {
        freed += delete(file)?;
    }
    for repo in children(root)? {
        for file in paths_under(&root.join(repo).join("snapshots"))? {
            unused.remove(&file.canonicalize().at(&file)?);
        }
    }
    let root = root.canonicalize().at(root)?;
    for content in unused.iter().filter(|content| content.starts_with(&root)) {
        freed += delete(content)?;
    }
    Ok(freed)
}

/// Deletes a file or link, and returns the bytes that it held.
fn delete(path: &Path) -> Result<u64> {
    let size = path.symlink_metadata().ok().filter(|file| file.is_file()).map_or(0, |file| file.len());
    remove_file(path).map(|()| size)
}

fn paths_under(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(files_under(folder)?.iter().map(|file| folder.join(file)).collect())
}
