//! The files that a command's inputs name, with folders expanded.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::input;
use crate::overwrite::ExistingFile;

/// The files to read documents from, in order.
pub struct Inputs {
    /// The inputs as the user gave them, for messages.
    pub(super) names: String,
    pub(super) files: Vec<InputFile>,
}

pub(super) struct InputFile {
    /// The file's path, or `-` for standard input.
    pub path: PathBuf,
    /// Whether the file was found in a folder, and not named on the command line.
    pub is_in_folder: bool,
}

impl InputFile {
    /// The file's extension in lower case, or an empty string.
    pub fn extension(&self) -> String {
        self.path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
    }
}

impl Inputs {
    /// Lists the files of `inputs`, and reads none. With no inputs, it lists standard input.
    pub fn list(inputs: &[PathBuf]) -> Result<Self> {
        let inputs = if inputs.is_empty() { &["-".into()] } else { inputs };
        let mut files = Vec::new();
        for path in inputs {
            if path.is_dir() {
                add_folder(path, &mut files)?;
            } else {
                files.push(InputFile { path: path.clone(), is_in_folder: false });
            }
        }
        let names: Vec<String> = inputs.iter().map(|path| input::name(path)).collect();
        Ok(Self { names: names.join(", "), files })
    }

    /// The paths of the files, without standard input.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.files.iter().map(|file| file.path.clone()).filter(|path| path != "-")
    }

    /// Leaves out the file at `path` wherever it was found in a folder. Returns whether the file was in the
    /// list.
    pub fn remove_from_folders(&mut self, path: &Path) -> bool {
        let Some(unwanted) = ExistingFile::at(path) else { return false };
        let count = self.files.len();
        self.files.retain(|file| !(file.is_in_folder && unwanted.is_at(&file.path)));
        self.files.len() < count
    }
}

/// Adds files in order of name, without hidden ones, and without following links to folders.
fn add_folder(folder: &Path, files: &mut Vec<InputFile>) -> Result<()> {
    let entries = folder.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    let mut entries = entries.with_context(|| format!("cannot read {}", folder.display()))?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries {
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            add_folder(&path, files)?;
        } else if path.is_file() || !path.exists() {
            // A broken link is listed, so that it gets a line with an error.
            files.push(InputFile { path, is_in_folder: true });
        }
    }
    Ok(())
}
