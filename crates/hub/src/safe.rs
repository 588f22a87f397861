//! Checks that a name from a user or a server can safely become part of a path in the cache.

use crate::names::MAX_PATH_BYTES;

/// Whether `id` is `owner/repo` by the hub's rules. `--` is refused, because the cache writes `/` that way.
pub(crate) fn is_repo_id(id: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && !part.ends_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split_once('/').is_some_and(|(owner, repo)| is_part(owner) && is_part(repo))
        && !id.contains("--")
        && !id.contains("..")
}

/// Whether `path`, joined to a folder, names a plain file inside it on every platform.
pub(crate) fn is_safe_path(path: &str) -> bool {
    // Windows drops trailing dots and spaces, which also rules out `.` and `..`.
    let is_safe = |part: &str| {
        !part.is_empty()
            && !part.ends_with(['.', ' '])
            && !part.contains(|c: char| c.is_control() || c == '\\' || c == ':')
            && !is_device(part)
    };
    path.len() <= MAX_PATH_BYTES && path.split('/').all(is_safe)
}

/// Whether Windows takes the name for a device, whatever its folder and extension.
fn is_device(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or(name).trim_end().to_ascii_uppercase();
    let port = stem.strip_prefix("COM").or(stem.strip_prefix("LPT"));
    ["CON", "PRN", "AUX", "NUL"].contains(&&*stem) || matches!(port.map(str::as_bytes), Some([b'0'..=b'9']))
}

/// Whether `text` is a SHA-1 hash in lowercase hexadecimal, such as a Git commit.
pub(crate) fn is_sha1(text: &str) -> bool {
    is_hex(text, 40)
}

/// Whether `text` is a SHA-256 hash in lowercase hexadecimal.
pub(crate) fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}
