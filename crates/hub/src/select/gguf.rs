//! Finds the GGUF models among a repository's file names, and selects the one that a reference means.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint;
use crate::names::{Role, Shard, base_name, mentions_draft, quant_tag, strip_extension};

/// The quantization tags that are tried, in order, when a reference names none.
const DEFAULT_QUANT_TAGS: [&str; 10] =
    ["Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "Q4_K_XL", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_XS"];
/// The float tags that are tried, in order, when no file has one of [`DEFAULT_QUANT_TAGS`].
const DEFAULT_FLOAT_TAGS: [&str; 4] = ["BF16", "F16", "FP16", "F32"];
/// The roles of whole models, with the preferred role first.
const MODEL_ROLES: [Role; 2] = [Role::Model, Role::ModelWithMtp];

/// A GGUF model, split or not, whose files may not all be there.
pub(crate) struct Gguf {
    pub files: Vec<String>,
    pub role: Role,
    stem: String,
    tag: Option<String>,
}

impl Gguf {
    /// The shortest text that picks this model out of `all`.
    pub fn label<'a>(&'a self, all: &[Gguf]) -> &'a str {
        match &self.tag {
            Some(tag) if matches!(matching(all, tag)[..], [only] if only.stem == self.stem) => tag,
            _ => &self.files[0],
        }
    }
}

/// Every GGUF among the file names of the repository `repo`.
pub(crate) fn all_in(repo: &str, names: &[String]) -> Vec<Gguf> {
    let mut all = Vec::new();
    for (stem, files) in files_by_stem(names) {
        all.push(Gguf { files, role: Role::of(stem), stem: stem.into(), tag: quant_tag(stem) });
    }
    // A repository of drafts has no other model. Its safetensors checkpoint is a draft too if its name says so.
    let has_gguf_model = all.iter().any(|gguf| gguf.role < Role::Draft);
    let has_checkpoint_model = checkpoint::select(repo, names).is_ok() && !mentions_draft(base_name(repo));
    if !has_gguf_model && !has_checkpoint_model {
        for draft in all.iter_mut().filter(|gguf| gguf.role == Role::Draft) {
            draft.role = Role::Model;
        }
    }
    all
}

/// The files of each GGUF, under its path less the shard number and extension.
fn files_by_stem(names: &[String]) -> BTreeMap<&str, Vec<String>> {
    let mut models = BTreeMap::new();
    let mut split = BTreeMap::new();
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
        models.entry(stem).or_insert_with(|| shard_names(&shard, present));
    }
    models
}

/// The names of a model's shards: in order up to the first missing one, and then only those that are present. A
/// name may claim thousands of shards.
fn shard_names(shard: &Shard, mut present: BTreeSet<&String>) -> Vec<String> {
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

/// The GGUFs that fit `wanted`, a file name or a tag. A tag picks a draft only if it has a word such as `dspark`.
pub(crate) fn matching<'a>(all: &'a [Gguf], wanted: &str) -> Vec<&'a Gguf> {
    let named = with_file_name(all, wanted);
    if !named.is_empty() {
        return named;
    }
    let mut roles = MODEL_ROLES.to_vec();
    if mentions_draft(wanted) {
        roles.push(Role::Draft);
    }
    first_nonempty(roles.into_iter().map(|role| with_tag(all, role, wanted)))
}

/// The GGUFs that fit a reference with no tag.
///
/// The quantization ranks first, since it decides the size of the download. Within one quantization, a plain model
/// comes before one with MTP layers. If no default tag is found, every model fits.
pub(crate) fn defaults(all: &[Gguf]) -> Vec<&Gguf> {
    for tag in DEFAULT_QUANT_TAGS {
        let quantized = first_nonempty(MODEL_ROLES.into_iter().map(|role| with_tag(all, role, tag)));
        if !quantized.is_empty() {
            return quantized;
        }
    }
    let Some(role) = MODEL_ROLES.into_iter().find(|&role| all.iter().any(|gguf| gguf.role == role)) else {
        return Vec::new();
    };
    let floats = first_nonempty(DEFAULT_FLOAT_TAGS.iter().map(|tag| with_tag(all, role, tag)));
    if floats.is_empty() { all.iter().filter(|gguf| gguf.role == role).collect() } else { floats }
}

/// The GGUFs that have a file at the path `wanted`, or else one of that name in any folder.
fn with_file_name<'a>(all: &'a [Gguf], wanted: &str) -> Vec<&'a Gguf> {
    let has_path = |gguf: &&Gguf| gguf.files.iter().any(|file| file.eq_ignore_ascii_case(wanted));
    let has_name = |gguf: &&Gguf| gguf.files.iter().any(|file| base_name(file).eq_ignore_ascii_case(wanted));
    let by_path: Vec<_> = all.iter().filter(has_path).collect();
    if by_path.is_empty() { all.iter().filter(has_name).collect() } else { by_path }
}

/// The GGUFs of one role whose tag is `wanted`, or else whose path holds `wanted` as whole words.
fn with_tag<'a>(all: &'a [Gguf], role: Role, wanted: &str) -> Vec<&'a Gguf> {
    let candidates = all.iter().filter(|gguf| gguf.role == role);
    let has_tag = |gguf: &&Gguf| gguf.tag.as_ref().is_some_and(|tag| tag.eq_ignore_ascii_case(wanted));
    let by_tag: Vec<_> = candidates.clone().filter(has_tag).collect();
    if !by_tag.is_empty() {
        return by_tag;
    }
    let between_dashes = |text: &str| format!("-{}-", text.to_ascii_uppercase().replace(['.', '/'], "-"));
    let words = between_dashes(wanted);
    candidates.filter(|gguf| between_dashes(&gguf.stem).contains(&words)).collect()
}

fn first_nonempty<T>(mut lists: impl Iterator<Item = Vec<T>>) -> Vec<T> {
    lists.find(|list| !list.is_empty()).unwrap_or_default()
}
