//! Reads the normalizer, pre-tokenizer and post-processor of `tokenizer.json`.

use serde_json::Value;

use crate::spec::{Alphabet, SpacePrefix};
use crate::{Error, Result, pre_tokenizer};

/// The steps that text goes through before BPE.
pub(super) struct Pipeline {
    pub alphabet: Alphabet,
    pub splits: Vec<String>,
    pub nfc: bool,
}

impl Pipeline {
    pub fn read(normalizer: &Value, pre_tokenizer: &Value) -> Result<Self> {
        let mut nfc = false;
        let mut alphabet = None;
        let mut prefix = SpacePrefix::Never;
        for step in steps(normalizer, "normalizers") {
            match step["type"].as_str() {
                Some("NFC") => nfc = true,
                Some("Prepend") if step["prepend"] == "▁" && alphabet.is_none() => {
                    prefix = SpacePrefix::Always
                }
                Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "▁" => {
                    alphabet = Some(Alphabet::SpaceMark(prefix));
                }
                _ => return Err(Error::Unsupported(format!("the normalizer {:.300}", step.to_string()))),
            }
        }

        let mut splits = Vec::new();
        for step in steps(pre_tokenizer, "pretokenizers") {
            let unsupported = || Error::Unsupported(format!("the pre-tokenizer {:.300}", step.to_string()));
            match (step["type"].as_str(), alphabet) {
                (Some("Split"), None) => splits.push(isolating_pattern(step).ok_or_else(unsupported)?),
                (Some("Digits"), None) if step["individual_digits"] == true => {
                    splits.push(pre_tokenizer::DIGIT)
                }
                (Some("Digits"), None) => splits.push(pre_tokenizer::NUMBER),
                (Some("ByteLevel"), None)
                    if step["add_prefix_space"] != true && prefix == SpacePrefix::Never =>
                {
                    if step["use_regex"] != false {
                        splits.push(pre_tokenizer::GPT2);
                    }
                    alphabet = Some(Alphabet::ByteLevel);
                }
                (Some("Metaspace"), None)
                    if step["replacement"] == "▁" && step["split"] == false && splits.is_empty() =>
                {
                    alphabet = Some(Alphabet::SpaceMark(metaspace_prefix(step)));
                }
                // Gemma splits at spaces, which has no effect because its normalizer has replaced them all.
                (Some("Split"), Some(Alphabet::SpaceMark(_))) if step["pattern"]["String"] == " " => {}
                _ => return Err(unsupported()),
            }
        }

        let alphabet = alphabet.ok_or_else(|| {
            Error::Unsupported("a BPE model with neither `ByteLevel` nor `▁` for spaces".to_owned())
        })?;
        Ok(Self { alphabet, splits: splits.into_iter().map(str::to_owned).collect(), nfc })
    }
}

/// The special token that the post-processor puts before every text.
pub(super) fn prepended_token(post_processor: &Value) -> Option<&str> {
    let steps = steps(post_processor, "processors");
    steps
        .into_iter()
        .find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str().or(step["cls"][0].as_str()))
}

/// The special tokens that the post-processor puts after every text.
pub(super) fn appended_tokens(post_processor: &Value) -> Vec<String> {
    let mut names = Vec::new();
    for step in steps(post_processor, "processors") {
        let template = step["single"].as_array().into_iter().flatten();
        let from_text = template.skip_while(|item| item["Sequence"].is_null());
        names.extend(from_text.filter_map(|item| item["SpecialToken"]["id"].as_str()).map(str::to_owned));
        names.extend(step["sep"][0].as_str().map(str::to_owned));
    }
    names
}

/// The special tokens that the post-processor puts between the texts of a pair, and whether the second text has token
/// type 1.
pub(super) fn pair_template(post_processor: &Value) -> (Vec<String>, bool) {
    for step in steps(post_processor, "processors") {
        if let Some(sep) = step["sep"][0].as_str() {
            let is_roberta = step["type"] == "RobertaProcessing";
            return (vec![sep.to_owned(); if is_roberta { 2 } else { 1 }], !is_roberta);
        }
        if let Some(template) = step["pair"].as_array() {
            let after_first = template.iter().skip_while(|item| item["Sequence"].is_null()).skip(1);
            let names = after_first.map_while(|item| item["SpecialToken"]["id"].as_str()).map(str::to_owned);
            return (names.collect(), template.iter().any(|item| item["Sequence"]["type_id"] == 1));
        }
    }
    (Vec::new(), false)
}

/// Flattens a component that may be null or a `Sequence` with its parts under `key`.
pub(super) fn steps<'a>(component: &'a Value, key: &str) -> Vec<&'a Value> {
    match component[key].as_array() {
        Some(parts) => parts.iter().flat_map(|part| steps(part, key)).collect(),
        None if component.is_null() => Vec::new(),
        None => vec![component],
    }
}

/// The pattern of a `Split` that makes each match a piece and loses no text.
fn isolating_pattern(split: &Value) -> Option<&str> {
    let pattern = pre_tokenizer::usual_spelling(split["pattern"]["Regex"].as_str()?);
    // Keeping only the matches is the same thing for the known patterns that match everything.
    let keeps_everything = split["behavior"] == "Removed"
        && split["invert"] == true
        && pattern.ends_with(r"|\s+")
        && [false, true]
            .iter()
            .any(|&whole| pre_tokenizer::by_structure(&[pattern.to_owned()], whole).is_some());
    (split["behavior"] == "Isolated" || keeps_everything).then_some(pattern)
}

fn metaspace_prefix(step: &Value) -> SpacePrefix {
    match step["prepend_scheme"].as_str() {
        Some("never") => SpacePrefix::Never,
        Some("first") => SpacePrefix::FirstIfAbsent,
        _ => SpacePrefix::IfAbsent,
    }
}
