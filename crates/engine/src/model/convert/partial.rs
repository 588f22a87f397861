//! The temporary file that a conversion writes to until the model is complete.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tempfile::NamedTempFile;

const SUFFIX: &str = ".partial";
const RANDOM_LETTERS: usize = 6;

/// Creates `.NAME.XXXXXX.partial` beside `path`, and deletes any such file that a killed conversion left
/// there. The new file is locked, which tells other conversions that it is in use.
pub fn beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let prefix = format!(".{}.", path.file_name().unwrap_or_default().to_string_lossy());
    let is_partial = |name: &str| {
        let random = name.strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(SUFFIX));
        random.is_some_and(|random| random.len() == RANDOM_LETTERS)
    };
    // Errors in cleaning up and in locking are ignored, because the conversion is correct without either.
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_str().is_some_and(is_partial) && entry.path().is_file();
        if is_ours && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(&prefix).suffix(SUFFIX).rand_bytes(RANDOM_LETTERS);
    let partial = builder.make_in(folder, |path| File::create_new(path))?;
    let _ = partial.as_file().try_lock();
    Ok(partial)
}
