//! Tokenizes the labels of a question, and computes each label's probability from its token sequences.

use weftline_tokenize::{TokenKind, Tokenizer};

use crate::Prompt;
use crate::math::log_sum_exp;

/// One way to write a label, as a sequence of tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LabelTokens {
    /// The index of the label among the question's outcomes.
    pub label: usize,
    pub ids: Vec<u32>,
}

/// The distinct token sequences by which a reply to `prompt` can begin with each of `labels`.
///
/// A label is scored whole, both as written and capitalised. Its other cases and spacings count if they are one
/// token, since those need no extra forward pass. With `first_tokens`, a label is scored only as written, and only
/// until it differs from the other labels.
///
/// The error is the index of a label whose tokens are empty or equal to those of another label.
pub(crate) fn tokenize<'a>(
    labels: impl Iterator<Item = &'a str> + Clone,
    prompt: &Prompt,
    first_tokens: bool,
    tokenizer: &Tokenizer,
) -> Result<Vec<LabelTokens>, usize> {
    let newline = tokenizer.encode("\n");
    // Some tokenizers put a space before a text, which a leading newline prevents.
    let encode_exactly = |text: &str| match tokenizer.encode(&format!("\n{text}")).strip_prefix(&newline[..])
    {
        Some(ids) => ids.to_vec(),
        None => tokenizer.encode(text),
    };
    let ends_in_special_token =
        prompt.ids.last().is_some_and(|&id| tokenizer.token_kind(id) != TokenKind::Text);
    let encode_as_reply = |text: &str| {
        if first_tokens || prompt.text.ends_with(char::is_whitespace) {
            encode_exactly(text)
        } else if ends_in_special_token {
            tokenizer.encode(text)
        } else {
            encode_exactly(&format!(" {text}"))
        }
    };

    let mut written: Vec<LabelTokens> = Vec::new();
    for (label, text) in labels.clone().enumerate() {
        let ids = encode_as_reply(text.trim());
        if ids.is_empty() || written.iter().any(|other| other.ids == ids) {
            return Err(label);
        }
        written.push(LabelTokens { label, ids });
    }
    if first_tokens {
        return Ok(written.iter().map(|tokens| distinguishing_prefix(tokens, &written)).collect());
    }

    let mut variants: Vec<LabelTokens> = Vec::new();
    for (label, text) in labels.map(str::trim).enumerate() {
        let (first, rest) = text.split_at(text.ceil_char_boundary(1));
        let capitalised = first.to_uppercase() + rest;
        let cases = [text, &capitalised, &text.to_lowercase(), &text.to_uppercase()];
        let spaced =
            cases.iter().flat_map(|case| [encode_exactly(case), encode_exactly(&format!(" {case}"))]);
        let mut sequences: Vec<Vec<u32>> = spaced.filter(|ids| ids.len() == 1).collect();
        sequences.push(encode_as_reply(&capitalised));
        for ids in sequences {
            let variant = LabelTokens { label, ids };
            if !variant.ids.is_empty() && !variants.contains(&variant) {
                variants.push(variant);
            }
        }
    }
    // A variant that two labels share, as `us` and `US` do, counts for neither.
    let is_unique = |variant: &&LabelTokens| {
        written.iter().chain(&variants).filter(|other| other.ids == variant.ids).count() == 1
    };
    Ok(written.iter().chain(variants.iter().filter(is_unique)).cloned().collect())
}

/// Cuts `tokens` after the first token that sets it apart from the other labels in `all`.
fn distinguishing_prefix(tokens: &LabelTokens, all: &[LabelTokens]) -> LabelTokens {
    let others = all.iter().filter(|other| other.label != tokens.label);
    let shared = others.map(|other| other.ids.iter().zip(&tokens.ids).take_while(|(a, b)| a == b).count());
    let ids = tokens.ids.iter().copied().take(shared.max().unwrap_or(0) + 1).collect();
    LabelTokens { label: tokens.label, ids }
}

/// The log-probability of each of `count` labels. `logprobs` holds, for each of `sequences`, the
/// log-probability that the reply begins with it.
///
/// A reply that begins with `refund full` also begins with `refund`. Such a reply counts only for the longest
/// sequence.
pub(crate) fn log_probabilities(sequences: &[LabelTokens], logprobs: &[f64], count: usize) -> Vec<f64> {
    let mut kept = vec![1.0; sequences.len()];
    for (sequence, log) in sequences.iter().zip(logprobs) {
        let prefixes = sequences.iter().enumerate().filter(|(_, other)| {
            other.ids.len() < sequence.ids.len() && sequence.ids.starts_with(&other.ids)
        });
        if let Some((parent, _)) = prefixes.max_by_key(|(_, other)| other.ids.len()) {
            kept[parent] -= (log - logprobs[parent]).exp();
        }
    }
    // The share that remains for a prefix can vanish in the rounding of the logits, so it has a floor.
    let own = |index: usize| logprobs[index] + f64::max(kept[index], f32::EPSILON.into()).ln();
    let of_label = |label| (0..sequences.len()).filter(move |&index| sequences[index].label == label);
    (0..count).map(|label| log_sum_exp(of_label(label).map(own))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_that_begins_another_keeps_only_what_is_left() {
        let sequences = [(0, vec![7]), (1, vec![7, 8]), (2, vec![7, 8, 9]), (0, vec![5])];
        let sequences = sequences.map(|(label, ids)| LabelTokens { label, ids });
        let logprobs = log_probabilities(&sequences, &[0.5, 0.3, 0.2, 0.05].map(f64::ln), 3);
        for (log, expected) in logprobs.iter().zip([0.25, 0.1, 0.2]) {
            assert!((log.exp() - expected).abs() < 1e-12);
        }
    }
}
