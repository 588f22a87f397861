//! A line for each document, written so that a run can be taken up again.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::documents::{Document, SomeFailed};
use crate::output;

pub struct Results {
    /// Without one, lines go to standard output.
    file: Option<(File, PathBuf)>,
    /// Of all that decides an answer, but for the document.
    settings: Sha256,
    failed: usize,
}

impl Results {
    pub fn new(settings: &[u8]) -> Self {
        Self { file: None, settings: Sha256::new_with_prefix(settings), failed: 0 }
    }

    pub fn create(&mut self, path: &Path) -> Result<()> {
        let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        self.file = Some((file, path.to_owned()));
        Ok(())
    }

    /// Keeps the whole lines of `path`, which must answer the first of `documents`, and says how many.
    pub fn resume(&mut self, path: &Path, documents: &[Document]) -> Result<usize> {
        let cannot = || format!("cannot resume {}", path.display());
        let mut options = File::options();
        let mut file =
            options.read(true).write(true).create(true).truncate(false).open(path).with_context(cannot)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).with_context(cannot)?;

        let (mut done, mut length) = (0, 0);
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let begins_like_ours = line.iter().zip(br#"{"id":"#).all(|(found, ours)| found == ours);
            if !line.ends_with(b"\n") && begins_like_ours {
                break;
            }
            let found: Value = serde_json::from_slice(line).unwrap_or_default();
            let is_answer = |document: &Document| found["digest"] == self.digest(document);
            if !documents.get(done).is_some_and(is_answer) {
                bail!(
                    "{}: line {} was not written for these documents, questions, heads, model and flags; \
                     leave out --resume, or choose another --output",
                    cannot(),
                    done + 1
                );
            }
            self.failed += usize::from(found.get("error").is_some());
            (done, length) = (done + 1, length + line.len() as u64);
        }
        file.set_len(length)
            .and_then(|()| io::Seek::seek(&mut file, io::SeekFrom::End(0)))
            .with_context(cannot)?;
        output::note(format_args!("resuming after {done} of {} documents", documents.len()));
        self.file = Some((file, path.to_owned()));
        Ok(done)
    }

    pub fn is_on_terminal(&self) -> bool {
        self.file.is_none() && io::stdout().is_terminal()
    }

    /// `outcome` is the response, or why there is none.
    pub fn write(&mut self, document: &Document, outcome: Result<Value, String>) -> Result<()> {
        self.failed += usize::from(outcome.is_err());
        let mut line = json!({"id": document.id});
        let body = outcome.unwrap_or_else(|error| json!({"error": error}));
        body.as_object().into_iter().flatten().for_each(|(key, value)| line[key] = value.clone());
        let Some((_, path)) = &self.file else { return output::line(line) };
        let cannot = format!("cannot write {}", path.display());
        line["digest"] = self.digest(document).into();
        self.file
            .iter_mut()
            .try_for_each(|(file, _)| file.write_all(format!("{line}\n").as_bytes()))
            .context(cannot)
    }

    pub fn finish(self, total: usize) -> Result<()> {
        match self.failed {
            0 => Ok(()),
            failed => Err(SomeFailed { failed, total }.into()),
        }
    }

    fn digest(&self, document: &Document) -> String {
        let text = document.text.as_deref().unwrap_or_default();
        let digest =
            self.settings.clone().chain_update(document.id.to_string()).chain_update(text).finalize();
        digest[..6].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
