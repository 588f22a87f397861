//! Parses a file name for its shard number, its quantization tag, and whether the file is a model at all.

pub(crate) const MAX_PATH_BYTES: usize = 1024;
const MAX_SHARDS: usize = 4096;

/// The words by which publishers mark a draft model for speculative decoding.
const DRAFT_WORDS: [&str; 6] = ["dflash", "draft", "dspark", "eagle", "eagle3", "mtp"];

/// The last component of a `/`-separated path.
pub(crate) fn base_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// `path` without `extension`, in any letter case.
pub(crate) fn strip_extension<'a>(path: &'a str, extension: &str) -> Option<&'a str> {
    let (stem, found) = path.rsplit_once('.')?;
    found.eq_ignore_ascii_case(extension).then_some(stem)
}

/// A file named `STEM-00002-of-00005.EXTENSION`.
pub(crate) struct Shard<'a> {
    pub stem: &'a str,
    pub count: usize,
    digits: usize,
    pub suffix: &'a str,
}

impl<'a> Shard<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        let (front, back) = path.rsplit_once("-of-")?;
        let (stem, index) = front.rsplit_once('-')?;
        let (count, _) = back.split_once('.')?;
        // Each sibling's name repeats the leading zeros, and a format's width panics beyond 65,535.
        let count = usize::from(count.parse::<u16>().ok().filter(|_| path.len() <= MAX_PATH_BYTES)?);
        if !(1..=MAX_SHARDS).contains(&count) || usize::from(index.parse::<u16>().ok()?) > count {
            return None;
        }
        Some(Self { stem, count, digits: index.len(), suffix: &path[front.len()..] })
    }

    /// The names of all shards of the same file, in order.
    pub fn siblings(&self) -> impl Iterator<Item = String> {
        let Self { stem, count, digits, suffix } = *self;
        (1..=count).map(move |index| format!("{stem}-{index:0digits$}{suffix}"))
    }
}

/// The last quantization tag in a name, in capitals: `UD-Q2_K_XL` of `model-UD-Q2_K_XL`.
pub(crate) fn quant_tag(stem: &str) -> Option<String> {
    const FAMILIES: [&str; 8] = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"];
    let name = stem.to_ascii_uppercase();
    let is_tag = |rest: &str| {
        let mut after_family = FAMILIES.iter().filter_map(|family| rest.strip_prefix(family));
        after_family.any(|bits| bits.starts_with(|c: char| c.is_ascii_digit()))
    };
    let word_starts = name.rmatch_indices(['-', '.', '_', '/', ' ']).map(|(at, _)| at + 1);
    let start = word_starts.chain([0]).find(|&at| is_tag(&name[at..]))?;
    let tag = name[start..].split(['-', '.', '/', ' ']).next()?;
    let is_dynamic = name[..start].rsplit(['-', '.', '/']).nth(1) == Some("UD");
    Some(if is_dynamic { format!("UD-{tag}") } else { tag.into() })
}

/// What a GGUF file is for, as far as its name tells. Roles are ordered from the best choice of model to the
/// worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Model,
    /// A model that includes its multi-token prediction (MTP) layers, such as `X-MTP-Q4_K_M`.
    ModelWithMtp,
    /// A draft model or MTP head, such as `dspark-X-Q8_0` or `X-mtp-Q8_0`.
    Draft,
    /// A vision projector or an importance matrix.
    Accessory,
}

impl Role {
    /// The role of the file whose path, less its shard number and extension, is `stem`.
    pub fn of(stem: &str) -> Self {
        let name = base_name(stem).to_ascii_lowercase();
        if name.contains("mmproj") || (name.contains("imatrix") && quant_tag(stem).is_none()) {
            return Self::Accessory;
        }
        if !mentions_draft(stem) {
            return Self::Model;
        }
        // As in llama.cpp, `MTP` in capitals within a name marks a whole model, and `mtp` marks the head alone.
        let only_mentions_mtp = words(stem).filter(|word| is_draft_word(word)).all(|word| word == "MTP");
        if only_mentions_mtp && !name.starts_with("mtp") { Self::ModelWithMtp } else { Self::Draft }
    }
}

/// Whether a file name, repository name or tag has a word that marks a draft model.
pub(crate) fn mentions_draft(text: &str) -> bool {
    words(text).any(is_draft_word)
}

fn is_draft_word(word: &str) -> bool {
    DRAFT_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(['-', '.', '_', '/', ' '])
}
