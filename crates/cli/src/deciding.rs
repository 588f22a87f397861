//! The flags and helpers that `ask`, `scan`, `embed`, `fit` and `serve` share: profiles and heads.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use weftline::decide::{Decider, Error, Head, Profile};
use weftline::{Model, Precision, engine};

use crate::commands::Usage;
use crate::documents::Document;
use crate::load::{LoadFlags, ModelName, TemplateFlag};
use crate::{input, output};

/// The `--profile` flag.
#[derive(clap::Args)]
pub struct ProfileFlag {
    /// The prompt templates for questions: default, alias3, or a profile's JSON file
    #[arg(long, value_name = "NAME_OR_FILE", default_value = "default")]
    pub profile: PathBuf,
}

impl ProfileFlag {
    pub fn read(&self) -> Result<Profile> {
        let name = self.profile.display();
        match self.profile.to_str().and_then(Profile::built_in) {
            Some(profile) => Ok(profile),
            None if self.profile.is_file() => {
                Profile::from_json(&input::file_text(&self.profile)?).with_context(|| name.to_string())
            }
            None => {
                let names = Profile::names().collect::<Vec<_>>().join(", ");
                bail!(Usage(format!("there is no profile `{name}`; use {names} or a JSON file")))
            }
        }
    }

    /// The profile's file, unless it is built in.
    pub fn file(&self) -> Option<PathBuf> {
        let is_built_in = self.profile.to_str().and_then(Profile::built_in).is_some();
        (!is_built_in).then(|| self.profile.clone())
    }

    /// The profile as the user gave it: a built-in profile's name, or a file's JSON.
    pub fn as_written(&self) -> Result<Value> {
        match self.profile.to_str().filter(|name| Profile::built_in(name).is_some()) {
            Some(name) => Ok(name.into()),
            None => input::json(&self.profile),
        }
    }
}

/// The `--heads` flag.
#[derive(clap::Args)]
pub struct HeadFlag {
    /// A head (a classifier from `weftline fit`), or a folder of heads; NAME.bin is the head NAME. May be
    /// repeated
    #[arg(long, visible_alias = "head", value_name = "PATH")]
    pub heads: Vec<PathBuf>,
}

impl HeadFlag {
    /// Reads the head files, so that a bad one is reported before the model is loaded.
    pub fn read(&self) -> Result<Heads> {
        let mut files = Vec::new();
        for path in &self.heads {
            files.extend(head_files(path)?);
        }
        let mut heads: Vec<HeadFile> = Vec::new();
        for path in files {
            let name = Head::name_of_file(&path);
            if let Some(other) = heads.iter().find(|other| other.name == name) {
                bail!(
                    "{} and {} are both the head `{name}`; rename one",
                    other.path.display(),
                    path.display()
                );
            }
            let bytes = input::file_bytes(&path)?;
            let head = Head::from_bytes(&bytes).with_context(|| path.display().to_string())?;
            heads.push(HeadFile { name, path, head });
        }
        Ok(Heads(heads))
    }
}

fn head_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.with_context(|| format!("cannot read {}", path.display()))?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "bin"));
    if files.is_empty() {
        bail!("{} holds no head (NAME.bin); make some with `weftline fit`", path.display());
    }
    files.sort();
    Ok(files)
}

/// The heads that `--heads` names.
pub struct Heads(Vec<HeadFile>);

struct HeadFile {
    name: String,
    path: PathBuf,
    head: Head,
}

impl Heads {
    pub fn add_to(&self, mut decider: Decider) -> Result<Decider> {
        for HeadFile { name, path, head } in &self.0 {
            decider = decider.head(name, head.clone()).with_context(|| path.display().to_string())?;
        }
        Ok(decider)
    }

    /// The files that the heads were read from.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|file| file.path.clone())
    }

    /// The names and contents of the heads, for the digest of a resumable output.
    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|file| [file.name.as_bytes(), &file.head.to_bytes()].concat()).collect()
    }
}

/// The flags that load a model for decisions or embeddings.
#[derive(clap::Args)]
pub struct DecisionLoadFlags {
    #[command(flatten)]
    pub template: TemplateFlag,
    #[command(flatten)]
    pub load: LoadFlags,
}

impl DecisionLoadFlags {
    /// The local files that [`open`](Self::open) reads.
    pub fn files(&self, model: &ModelName) -> Vec<PathBuf> {
        let mut files = model.local_files();
        files.extend(self.template.chat_template_file.clone());
        files.extend(self.load.given.mmproj.clone());
        for lora in self.load.options().into_iter().flat_map(|options| options.lora) {
            files.extend(crate::overwrite::model_files(&lora.path));
        }
        files
    }

    /// Opens the model. The default precision is `exact`, which does not quantize activations.
    pub fn open(&self, model: &ModelName) -> Result<Model> {
        let mut options = self.load.options()?;
        options.precision.get_or_insert(Precision::Exact);
        let builder = self.template.apply(model.builder_with(options))?;
        model.open(builder)
    }
}

/// Whether `error` fails only one document, given that the questions are valid.
pub fn affects_one_document(error: &Error) -> bool {
    use engine::Error::{NonFinite, OutOfMemory};
    matches!(error, Error::Field { .. } | Error::Engine(OutOfMemory { .. } | NonFinite))
}

/// Sorts the `outcome` of embedding or reranking `document`. The outer error is a message that fails only that document, and
/// the inner error ends the command.
pub fn blame_document<T>(document: &Document, outcome: Result<T, Error>) -> Result<Result<T, Error>, String> {
    const REMEDY: &str = "split it, cut it with --truncate, or raise --ctx-size if the model allows more";
    let place = &document.place;
    match outcome {
        Err(Error::TooLong { tokens, context, .. }) => {
            Err(format!("{place} has {tokens} tokens, but the context holds {context}; {REMEDY}"))
        }
        // These would fail every document.
        Err(error) if matches!(error.field(), Some("model" | "pooling" | "query")) => Ok(Err(error)),
        Err(Error::FarTooLong { context, .. }) => {
            Err(format!("{place} has far more tokens than the {context} that the context holds; {REMEDY}"))
        }
        Err(error) if affects_one_document(&error) => Err(format!("{place}: {error}")),
        outcome => Ok(outcome),
    }
}

pub fn warn(warning: &str) {
    output::note(format_args!("warning: {}", output::one_line(warning)));
}
