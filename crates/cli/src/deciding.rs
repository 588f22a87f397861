//! The arguments that the commands about decisions share.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use weftline::decide::{Decider, Error, Head, Profile, Questions};
use weftline::{Model, Precision, engine};

use crate::commands::Usage;
use crate::load::{LoadFlags, ModelName, TemplateFlag};
use crate::{input, output};

/// How questions are put to the model.
#[derive(clap::Args)]
pub struct ProfileFlag {
    /// How prompts for decisions are laid out: default, alias3, or a profile's JSON file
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

    /// A built-in profile's name, or a file's JSON.
    pub fn as_written(&self) -> Result<Value> {
        match self.profile.to_str().filter(|name| Profile::built_in(name).is_some()) {
            Some(name) => Ok(name.into()),
            None => input::json(&self.profile),
        }
    }
}

/// The heads that questions may use.
#[derive(clap::Args)]
pub struct HeadFlag {
    /// A head file, or a folder of them; NAME.bin is the head NAME. May be repeated
    #[arg(long, visible_alias = "head", value_name = "PATH")]
    pub heads: Vec<PathBuf>,
}

impl HeadFlag {
    /// Reads the files, so that a bad one is told before the model is loaded.
    pub fn read(&self) -> Result<Heads> {
        let mut heads: Vec<(String, PathBuf, Head)> = Vec::new();
        for path in self.heads.iter().map(|path| head_files(path)).collect::<Result<Vec<_>>>()?.concat() {
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            if let Some((_, other, _)) = heads.iter().find(|(other, ..)| *other == name) {
                bail!("{} and {} are both the head `{name}`; rename one", other.display(), path.display());
            }
            let bytes = input::file_bytes(&path)?;
            let head = Head::from_bytes(&bytes).with_context(|| path.display().to_string())?;
            heads.push((name, path, head));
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

pub struct Heads(Vec<(String, PathBuf, Head)>);

impl Heads {
    pub fn add_to(&self, decider: Decider) -> Result<Decider> {
        self.0.iter().try_fold(decider, |decider, (name, path, head)| {
            decider.head(name, head.clone()).with_context(|| path.display().to_string())
        })
    }

    /// The files that they were read from.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|(_, path, _)| path.clone())
    }

    /// Their names and contents.
    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|(name, _, head)| [name.as_bytes(), &head.to_bytes()].concat()).collect()
    }
}

/// How the model is opened for decisions.
#[derive(clap::Args)]
pub struct ExactFlags {
    #[command(flatten)]
    pub template: TemplateFlag,
    #[command(flatten)]
    pub load: LoadFlags,
}

impl ExactFlags {
    /// The local files that [`open`](Self::open) reads.
    pub fn files(&self, model: &ModelName) -> Vec<PathBuf> {
        let mut files = model.local_files();
        files.extend(self.template.chat_template_file.clone());
        files
    }

    /// Opens the model, by default without rounding activations.
    pub fn open(&self, model: &ModelName) -> Result<Model> {
        let builder = self.template.apply(self.load.apply(model.builder().precision(Precision::Exact))?)?;
        model.open(builder)
    }
}

/// The questions, and their JSON.
pub fn questions(path: &Path) -> Result<(Questions, Value)> {
    let text = input::file_text(path)?;
    let questions = Questions::from_json(&text).with_context(|| path.display().to_string())?;
    Ok((questions, serde_json::from_str(&text)?))
}

/// Whether `error` is about one document, once the questions are known to be sound.
pub fn spares_the_rest(error: &Error) -> bool {
    use engine::Error::{NonFinite, OutOfMemory};
    matches!(error, Error::Field { .. } | Error::Engine(OutOfMemory { .. } | NonFinite))
}

pub fn warn(warning: &str) {
    output::note(format_args!("warning: {}", output::one_line(warning)));
}
