//! Choosing a model's files from a repository's file names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::names::{Shard, base_name, quant_tag, strip_extension};
use crate::{Error, Result};

/// The tags tried, in order, when a reference names none.
const DEFAULT_TAGS: [&str; 14] = [
    "Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "Q4_K_XL", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_XS", "BF16",
    "F16", "FP16", "F32",
];

/// How many models an error offers by name.
const MAX_OFFERED: usize = 64;

/// What a safetensors folder needs beside its weights. Only the first is required.
const FOLDER_FILES: [&str; 8] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// Older spellings of the tokenizer, wanted only where there is no `tokenizer.json`.
const OLD_TOKENIZER_FILES: [&str; 3] = ["tokenizer.model", "vocab.json", "merges.txt"];
const SINGLE_WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// How a model is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A GGUF file, or the shards of one.
    Gguf,
    /// A folder of safetensors weights with their configs and tokenizer.
    Safetensors,
}

impl Format {
    /// What a loader opens: a GGUF's first file, or the folder.
    pub(crate) fn entry_point(self, snapshot: PathBuf, first_file: &str) -> PathBuf {
        match self {
            Self::Gguf => snapshot.join(first_file),
            Self::Safetensors => snapshot,
        }
    }
}

/// The files of one model. Shards are in order, and a folder's weights come last.
pub(crate) struct Selection {
    pub format: Format,
    pub files: Vec<String>,
}

/// A GGUF model, split or not, whose files may not all be there.
pub(crate) struct Gguf {
    pub files: Vec<String>,
    stem: String,
    tag: Option<String>,
}

impl Gguf {
    /// The shortest text that picks this model out of `all`.
    pub fn label<'a>(&'a self, all: &[Gguf]) -> &'a str {
        let is_unique = |tag: &&str| matching(all, tag).len() == 1;
        self.tag.as_deref().filter(is_unique).unwrap_or(&self.files[0])
    }

    /// Vision projectors, importance matrices and draft heads sit beside models but are not ones.
    pub fn is_companion(&self) -> bool {
        let name = base_name(&self.stem).to_ascii_lowercase();
        name.contains("mmproj")
            || name.starts_with("mtp-")
            || (name.contains("imatrix") && self.tag.is_none())
    }
}

pub(crate) fn ggufs(names: &[String]) -> Vec<Gguf> {
    let (mut models, mut split) = (BTreeMap::new(), BTreeMap::new());
    for name in names {
        let Some(whole) = strip_extension(name, "gguf") else { continue };
        match Shard::parse(name) {
            None => drop(models.insert(whole, vec![name.clone()])),
            Some(shard) => {
                let (_, present) = split.entry(shard.stem).or_insert((shard, BTreeSet::new()));
                present.insert(name);
            }
        }
    }
    // Where a model is published both whole and split, the whole file wins.
    for (stem, (shard, present)) in split {
        models.entry(stem).or_insert_with(|| parts(&shard, present));
    }
    models.into_iter().map(|(stem, files)| Gguf { files, stem: stem.into(), tag: quant_tag(stem) }).collect()
}

/// The parts in order up to the first missing one, and then only those present: a name may promise thousands.
fn parts(shard: &Shard, mut present: BTreeSet<&String>) -> Vec<String> {
    let mut files = Vec::new();
    for name in shard.siblings() {
        let is_missing = !present.remove(&name);
        files.push(name);
        if is_missing {
            files.extend(present.into_iter().filter(|name| name.ends_with(shard.suffix)).cloned());
            break;
        }
    }
    files
}

/// The models that fit `wanted` by the strictest rule that any of them meets.
pub(crate) fn matching<'a>(all: &'a [Gguf], wanted: &str) -> Vec<&'a Gguf> {
    let is_wanted = |name: &str| name.eq_ignore_ascii_case(wanted);
    let words = |text: &str| format!("-{}-", text.to_ascii_uppercase().replace(['.', '/'], "-"));
    let rules: [&dyn Fn(&Gguf) -> bool; 4] = [
        &|model| model.files.iter().any(|file| is_wanted(file)),
        &|model| model.files.iter().any(|file| is_wanted(base_name(file))),
        &|model| !model.is_companion() && model.tag.as_deref().is_some_and(is_wanted),
        &|model| !model.is_companion() && words(&model.stem).contains(&words(wanted)),
    ];
    let fits = rules.iter().map(|rule| all.iter().filter(|model| rule(model)).collect::<Vec<_>>());
    fits.into_iter().find(|models| !models.is_empty()).unwrap_or_default()
}

/// Picks the GGUF that `wanted` names; or with no wish the default GGUF, else the safetensors folder.
pub(crate) fn select(repo: &str, names: &[String], wanted: Option<&str>) -> Result<Selection> {
    let all = ggufs(names);
    let models: Vec<_> = all.iter().filter(|model| !model.is_companion()).collect();
    let labels = |models: &[&Gguf]| {
        let more = (models.len() > MAX_OFFERED).then(|| format!("and {} more", models.len() - MAX_OFFERED));
        models.iter().take(MAX_OFFERED).map(|model| model.label(&all).to_owned()).chain(more).collect()
    };
    let fits = match wanted {
        Some(wanted) => matching(&all, wanted),
        None if models.is_empty() => return folder(repo, names),
        None => {
            let by_tag = DEFAULT_TAGS.iter().map(|tag| matching(&all, tag)).find(|fits| !fits.is_empty());
            by_tag.unwrap_or_else(|| models.clone())
        }
    };
    let repo = repo.to_owned();
    let names: BTreeSet<_> = names.iter().collect();
    match fits[..] {
        [] => Err(Error::NoSuchQuant {
            repo,
            wanted: wanted.unwrap_or_default().into(),
            available: labels(&models),
        }),
        [model] => match model.files.iter().find(|file| !names.contains(file)) {
            Some(file) => Err(Error::MissingShard { repo, file: file.clone() }),
            None => Ok(Selection { format: Format::Gguf, files: model.files.clone() }),
        },
        _ => Err(Error::Ambiguous { repo, choices: labels(&fits) }),
    }
}

/// Picks the safetensors model at the top of the repository.
pub(crate) fn folder(repo: &str, names: &[String]) -> Result<Selection> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let weights = if has(SINGLE_WEIGHTS) { vec![SINGLE_WEIGHTS.into()] } else { weight_shards(repo, names)? };
    if weights.is_empty() || !has(FOLDER_FILES[0]) {
        return Err(Error::NoModel { repo: repo.into() });
    }
    let old_tokenizer = OLD_TOKENIZER_FILES.into_iter().filter(|_| !has("tokenizer.json"));
    let index = (!has(SINGLE_WEIGHTS)).then_some(WEIGHTS_INDEX);
    let small = FOLDER_FILES.into_iter().chain(old_tokenizer).chain(index).filter(|name| has(name));
    Ok(Selection { format: Format::Safetensors, files: small.map(String::from).chain(weights).collect() })
}

fn weight_shards(repo: &str, names: &[String]) -> Result<Vec<String>> {
    let is_shard = |name: &&String| {
        let is_weights = name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/');
        is_weights && Shard::parse(name).is_some()
    };
    let mut shards: Vec<_> = names.iter().filter(is_shard).cloned().collect();
    shards.sort();
    // Some publishers count from 0, so only the number of parts tells that one is missing.
    let short = shards.first().and_then(|name| Shard::parse(name)).filter(|first| shards.len() < first.count);
    match short.and_then(|first| first.siblings().find(|name| !shards.contains(name))) {
        Some(file) => Err(Error::MissingShard { repo: repo.into(), file }),
        None => Ok(shards),
    }
}
