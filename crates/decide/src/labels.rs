//! The token sequences that spell each label, and a label's probability from theirs.

use weftline_tokenize::{TokenKind, Tokenizer};

use crate::Prompt;
use crate::math::log_sum_exp;

/// One way to write a label.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Spelling {
    pub label: usize,
    pub ids: Vec<u32>,
}

/// The spellings of `labels` as the reply to `prompt`, no two alike; or the index of a label that has none.
///
/// A label is read whole, as written and capitalised. Its other cases and spacings count where they are
/// one token, which costs nothing. With `first_tokens` it is read as written, until it differs from the rest.
pub(crate) fn spell<'a>(
    labels: impl Iterator<Item = &'a str> + Clone,
    prompt: &Prompt,
    first_tokens: bool,
    tokenizer: &Tokenizer,
) -> Result<Vec<Spelling>, usize> {
    let newline = tokenizer.encode("\n");
    // Alone, a text may get a space before it.
    let exactly = |text: &str| match tokenizer.encode(&format!("\n{text}")).strip_prefix(&newline[..]) {
        Some(ids) => ids.to_vec(),
        None => tokenizer.encode(text),
    };
    let after_marker = prompt.ids.last().is_some_and(|&id| tokenizer.token_kind(id) != TokenKind::Text);
    let naturally = |text: &str| match after_marker {
        _ if first_tokens || prompt.text.ends_with(char::is_whitespace) => exactly(text),
        true => tokenizer.encode(text),
        false => exactly(&format!(" {text}")),
    };

    let mut written: Vec<Spelling> = Vec::new();
    for (label, text) in labels.clone().enumerate() {
        let ids = naturally(text.trim());
        if ids.is_empty() || written.iter().any(|other| other.ids == ids) {
            return Err(label);
        }
        written.push(Spelling { label, ids });
    }
    if first_tokens {
        return Ok(written.iter().map(|spelling| shortest(spelling, &written)).collect());
    }

    let mut variants: Vec<Spelling> = Vec::new();
    for (label, text) in labels.map(str::trim).enumerate() {
        let (first, rest) = text.split_at(text.ceil_char_boundary(1));
        let capitalised = first.to_uppercase() + rest;
        let cases = [text, &capitalised, &text.to_lowercase(), &text.to_uppercase()];
        let cheap = cases.iter().flat_map(|case| [exactly(case), exactly(&format!(" {case}"))]);
        let whole = Some(naturally(&capitalised)).filter(|ids| !ids.is_empty());
        for ids in cheap.filter(|ids| ids.len() == 1).chain(whole) {
            let variant = Spelling { label, ids };
            variants.extend((!variants.contains(&variant)).then_some(variant));
        }
    }
    // A variant that two labels share, as `us` and `US` do, tells neither apart.
    let is_own = |variant: &&Spelling| {
        written.iter().chain(&variants).filter(|other| other.ids == variant.ids).count() == 1
    };
    Ok(written.iter().chain(variants.iter().filter(is_own)).cloned().collect())
}

fn shortest(spelling: &Spelling, all: &[Spelling]) -> Spelling {
    let others = all.iter().filter(|other| other.label != spelling.label);
    let shared = others.map(|other| other.ids.iter().zip(&spelling.ids).take_while(|(a, b)| a == b).count());
    let ids = spelling.ids.iter().copied().take(shared.max().unwrap_or(0) + 1).collect();
    Spelling { label: spelling.label, ids }
}

/// The log-probability of each of `count` labels, given that of a reply beginning with each spelling.
///
/// A reply that begins `refund full` also begins `refund`. It counts only for the longest that it spells.
pub(crate) fn log_probabilities(spellings: &[Spelling], logs: &[f64], count: usize) -> Vec<f64> {
    let mut kept = vec![1.0; spellings.len()];
    for (spelling, log) in spellings.iter().zip(logs) {
        let prefixes = spellings.iter().enumerate().filter(|(_, other)| {
            other.ids.len() < spelling.ids.len() && spelling.ids.starts_with(&other.ids)
        });
        if let Some((parent, _)) = prefixes.max_by_key(|(_, other)| other.ids.len()) {
            kept[parent] -= (log - logs[parent]).exp();
        }
    }
    // What is left can be lost in the rounding of the logits.
    let own = |index: usize| logs[index] + f64::max(kept[index], f32::EPSILON.into()).ln();
    let of_label = |label| (0..spellings.len()).filter(move |&index| spellings[index].label == label);
    (0..count).map(|label| log_sum_exp(of_label(label).map(own))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_that_begins_another_keeps_only_what_is_left() {
        let spellings = [(0, vec![7]), (1, vec![7, 8]), (2, vec![7, 8, 9]), (0, vec![5])];
        let spellings = spellings.map(|(label, ids)| Spelling { label, ids });
        let logs = log_probabilities(&spellings, &[0.5, 0.3, 0.2, 0.05].map(f64::ln), 3);
        for (log, expected) in logs.iter().zip([0.25, 0.1, 0.2]) {
            assert!((log.exp() - expected).abs() < 1e-12);
        }
    }
}
