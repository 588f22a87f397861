//! Keeps the driver's pipeline cache in a file between runs. The file only saves time, so no failure here is an
//! error.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

/// A cache file that has grown beyond this size, over many models and versions, is started afresh.
const MAX_BYTES: u64 = 64 << 20;

/// A cache file: a checksum of eight bytes, then the driver's data. A driver checks that the data is its own, but
/// may crash on damaged data.
pub struct DiskCache {
    path: PathBuf,
    saved_bytes: AtomicUsize,
}

fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

impl DiskCache {
    /// Opens the cache in `folder` for the driver with this id. Also returns the cached data, which is empty if the
    /// file is missing or damaged.
    pub fn open(folder: &Path, driver: [u8; 16]) -> (Self, Vec<u8>) {
        let path = folder.join(format!("kernels-{:032x}.bin", u128::from_be_bytes(driver)));
        let small = std::fs::metadata(&path).is_ok_and(|file| file.len() <= MAX_BYTES);
        let file = if small { std::fs::read(&path).unwrap_or_default() } else { Vec::new() };
        let data = match file.split_first_chunk() {
            Some((sum, data)) if *sum == checksum(data) => data.to_vec(),
            _ => Vec::new(),
        };
        (Self { path, saved_bytes: data.len().into() }, data)
    }

    /// Replaces the file atomically, if `data` is longer than the data in the file.
    pub fn save(&self, data: &[u8]) {
        if self.saved_bytes.fetch_max(data.len(), Ordering::Relaxed) >= data.len() {
            return;
        }
        let partial = self.path.with_extension(format!("{}-{}.part", std::process::id(), data.len()));
        let write = || {
            if let Some(folder) = self.path.parent() {
                std::fs::create_dir_all(folder)?;
            }
            std::fs::write(&partial, [&checksum(data), data].concat())?;
            std::fs::rename(&partial, &self.path)
        };
        if let Err(error) = write() {
            tracing::warn!(path = %self.path.display(), %error, "cannot write the kernel cache");
            let _ = std::fs::remove_file(&partial);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_data_of_the_same_driver_comes_back() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = temporary.path().join("not yet made");
        let (cache, data) = DiskCache::open(&folder, [1; 16]);
        assert_eq!(data, b"");
        cache.save(b"compiled kernels");
        assert_eq!(DiskCache::open(&folder, [1; 16]).1, b"compiled kernels");
        assert_eq!(DiskCache::open(&folder, [2; 16]).1, b"");

        let whole = std::fs::read(&cache.path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                std::fs::write(&cache.path, damaged).unwrap();
                assert_eq!(DiskCache::open(&folder, [1; 16]).1, b"", "{damaged:?}");
            }
        }
    }
}
