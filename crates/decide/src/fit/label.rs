//! Reading labels as people write them.

use serde_json::Value;

use crate::error::refuse;
use crate::{Kind, Question, Result, json};

/// The index of the outcome that `given` names, or `None` if it is blank.
pub(super) fn outcome(id: &str, question: &Question, given: &Value) -> Result<Option<usize>> {
    let text = json::text(given);
    let text = text.trim();
    if text.is_empty() {
        return Ok(None);
    }
    // Spreadsheets turn 1 into 1.0.
    let number = text.parse::<f64>().ok();
    let count = question.outcomes.len();
    let (found, expected) = match question.kind {
        Kind::Noul => {
            let found = match &*text.to_lowercase() {
                "true" | "yes" | "y" => Some(0),
                "false" | "no" | "n" => Some(1),
                _ => [1.0, 0.0].iter().position(|&value| Some(value) == number),
            };
            (found, "true or false, yes or no, or 1 or 0".to_owned())
        }
        Kind::Choice => {
            let options: Vec<String> = question.labels().map(str::to_owned).collect();
            (find(&options, text), format!("one of {options:?}"))
        }
        Kind::Score => {
            let levels: Vec<String> = question.outcomes.iter().map(|(_, text)| json::text(text)).collect();
            let numbered = (1..=count).position(|level| Some(level as f64) == number);
            (find(&levels, text).or(numbered), format!("a level from 1 to {count}, or one of {levels:?}"))
        }
    };
    match found {
        Some(index) => Ok(Some(index)),
        None => refuse(id, format!("is labelled {text:?}, but must be {expected}")),
    }
}

/// The name that is `text`, or else the only one that is but for case.
fn find(names: &[String], text: &str) -> Option<usize> {
    let mut alike =
        (0..names.len()).filter(|&index| names[index].trim().to_lowercase() == text.to_lowercase());
    let exact = names.iter().position(|name| name.trim() == text);
    exact.or(alike.next().filter(|_| alike.next().is_none()))
}
