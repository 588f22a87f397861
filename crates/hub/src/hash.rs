//! The hashes by which the hub names a file's content.

use serde::{Deserialize, Serialize};
use sha1::digest::DynDigest;

/// Which hash of a file's content the hub lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum HashKind {
    /// SHA-256, for a file that is stored in Git LFS.
    Sha256,
    /// Git's SHA-1 object id, for a small file that is stored in the repository itself.
    GitSha1,
    /// No hash is known, as for a plain URL.
    None,
}

/// Hashes a file as its bytes arrive.
pub struct Hasher(Box<dyn DynDigest>);

impl Hasher {
    /// A hasher for a file of `size` bytes, or `None` for [`HashKind::None`].
    pub fn new(kind: HashKind, size: u64) -> Option<Self> {
        match kind {
            HashKind::Sha256 => Some(Self(Box::new(sha2::Sha256::default()))),
            HashKind::GitSha1 => {
                let mut hasher = Self(Box::new(sha1::Sha1::default()));
                hasher.update(format!("blob {size}\0").as_bytes());
                Some(hasher)
            }
            HashKind::None => None,
        }
    }

    /// Adds the next bytes of the file.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The hash in lowercase hexadecimal, as the hub lists it.
    pub fn finish(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
