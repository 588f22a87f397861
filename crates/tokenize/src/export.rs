//! Writes a tokenizer as `tokenizer.ggml.*` metadata.

use std::borrow::Cow;
use std::collections::HashMap;

use weftline_gguf::Metadata;

use crate::limits::{self, MAX_TOKENS};
use crate::spec::{Merging, SPACE_MARK, SpacePrefix, Spec, Spelling, token_type};
use crate::vocab::Vocab;
use crate::{Error, Result, pre};

pub(crate) fn write(mut spec: Spec, vocab_size: usize, metadata: &mut Metadata) -> Result<()> {
    limits::check(&spec)?;
    limits::within("tokens", vocab_size, MAX_TOKENS)?;
    pad(&mut spec, vocab_size)?;
    let adds_eos = make_appended_token_eos(&mut spec)?;
    let eos_ids = unnamed_ends(&mut spec)?;
    match &spec.merging {
        Merging::Ranked { merges, whole_pieces } if spec.spelling == Spelling::ByteLevel => {
            let pre = pre::by_structure(&spec.splits, *whole_pieces).ok_or_else(|| {
                let splits = &spec.splits;
                Error::NotExportable(format!(
                    "the pre-tokenizer {splits:?} with ignore_merges = {whole_pieces}"
                ))
            })?;
            metadata.insert("tokenizer.ggml.model", "gpt2");
            metadata.insert("tokenizer.ggml.pre", pre.names[0]);
            metadata.insert("tokenizer.ggml.merges", joined(merges));
        }
        Merging::Ranked { merges, .. } if spec.tokens.iter().any(|token| token == "<turn|>") => {
            metadata.insert("tokenizer.ggml.model", "gemma4");
            metadata.insert("tokenizer.ggml.merges", joined(merges));
        }
        merging => {
            metadata.insert("tokenizer.ggml.model", "llama");
            metadata.insert("tokenizer.ggml.pre", "default");
            metadata.insert("tokenizer.ggml.scores", scores(&spec.tokens, merging));
            unmark_added_spaces(&mut spec);
        }
    }
    if let Spelling::SpaceMark(prefix) = spec.spelling {
        metadata.insert("tokenizer.ggml.add_space_prefix", prefix != SpacePrefix::Never);
    }
    write_whitespace_rules(&spec, metadata);
    let ids = [spec.bos, spec.eos, eos_ids.first().copied(), eos_ids.get(1).copied()];
    for (name, id) in ["bos", "eos", "eot", "eom"].into_iter().zip(ids) {
        if let Some(id) = id {
            metadata.insert(format!("tokenizer.ggml.{name}_token_id"), id);
        }
    }
    if !spec.suppressed.is_empty() {
        let ids: Vec<i32> = spec.suppressed.iter().map(|&id| id as i32).collect();
        metadata.insert("tokenizer.ggml.suppress_tokens", ids);
    }
    metadata.insert("tokenizer.ggml.add_bos_token", spec.adds_bos && spec.bos.is_some());
    metadata.insert("tokenizer.ggml.add_eos_token", adds_eos);
    metadata.insert("tokenizer.ggml.normalizer.nfc", spec.nfc);
    metadata.insert("tokenizer.ggml.token_type", spec.types);
    metadata.insert("tokenizer.ggml.tokens", spec.tokens.into_owned());
    Ok(())
}

/// GGUF has no keys for these rules. Other readers ignore ours, and so may differ around whitespace.
fn write_whitespace_rules(spec: &Spec, metadata: &mut Metadata) {
    match spec.spelling {
        Spelling::SpaceMark(SpacePrefix::IfAbsent) => {
            metadata.insert("tokenizer.ggml.prepend_scheme", "always")
        }
        Spelling::SpaceMark(SpacePrefix::FirstIfAbsent) => {
            metadata.insert("tokenizer.ggml.prepend_scheme", "first")
        }
        _ => None,
    };
    for (name, ids) in [("lstrip", &spec.strip_before), ("rstrip", &spec.strip_after)] {
        let mut ids: Vec<u32> = ids.iter().copied().collect();
        ids.sort_unstable();
        if !ids.is_empty() {
            metadata.insert(format!("tokenizer.ggml.{name}_token_ids"), ids);
        }
    }
}

/// Gives every row of the model a token. Other readers need the names to differ.
fn pad(spec: &mut Spec, vocab_size: usize) -> Result<()> {
    let tokens = spec.tokens.to_mut();
    // Text-only models often lack rows for the last added tokens, which are for images.
    if let Some(id) = spec.types.iter().skip(vocab_size).position(|&stored| stored == token_type::NORMAL) {
        let id = vocab_size + id;
        return Err(Error::Damaged(format!(
            "the tokenizer has id {id}, but the model's vocab_size is {vocab_size}"
        )));
    }
    tokens.resize(vocab_size, String::new());
    spec.types.resize(vocab_size, token_type::UNUSED);
    for (id, token) in tokens.iter_mut().enumerate().filter(|(_, token)| token.is_empty()) {
        *token = format!("[PAD{id}]");
    }
    Ok(())
}

/// GGUF can only say that EOS is appended. So, as in llama.cpp's converter, an appended token becomes
/// the EOS, and the listed EOS still ends a reply. Returns whether a token is appended.
fn make_appended_token_eos(spec: &mut Spec) -> Result<bool> {
    match spec.appended[..] {
        [] => Ok(false),
        [id] => {
            spec.other_ends.extend(spec.eos.replace(id));
            Ok(true)
        }
        ref ids => Err(Error::NotExportable(format!("several tokens appended to every text ({ids:?})"))),
    }
}

/// The end ids that a reader would not find by itself. GGUF has keys for two.
fn unnamed_ends(spec: &mut Spec) -> Result<Vec<u32>> {
    let mut ids = std::mem::take(&mut spec.other_ends);
    let vocab = Vocab::new(spec);
    ids.retain(|id| vocab.ends().binary_search(id).is_err());
    ids.sort_unstable();
    ids.dedup();
    if ids.len() > 2 {
        return Err(Error::NotExportable(format!("more than two extra end-of-reply ids ({ids:?})")));
    }
    Ok(ids)
}

fn joined(merges: &[(Cow<str>, Cow<str>)]) -> Vec<String> {
    merges.iter().map(|(left, right)| format!("{left} {right}")).collect()
}

/// The earlier the first merge that makes a token, the higher its score.
fn scores(tokens: &[String], merging: &Merging) -> Vec<f32> {
    let merges = match merging {
        Merging::Scored(scores) => return scores.clone(),
        Merging::Ranked { merges, .. } => merges,
    };
    let mut ranks = HashMap::with_capacity(tokens.len());
    for (rank, (left, right)) in merges.iter().enumerate() {
        ranks.entry(format!("{left}{right}")).or_insert(rank);
    }
    tokens.iter().map(|token| -(*ranks.get(token).unwrap_or(&merges.len()) as f32)).collect()
}

/// Readers look for user-defined tokens before they turn spaces into marks.
fn unmark_added_spaces(spec: &mut Spec) {
    for (token, &stored) in spec.tokens.to_mut().iter_mut().zip(&spec.types) {
        if stored == token_type::USER_DEFINED {
            *token = token.replace(SPACE_MARK, " ");
        }
    }
}
