//! Parses the labels of training examples, as people write them.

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
        Kind::YesNo => {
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
            // Beside levels called 0, 1 and 2, a label of 2 would have two meanings.
            if levels.iter().any(|level| level.trim().parse::<f64>().is_ok_and(f64::is_finite)) {
                (find(&levels, text), format!("one of {levels:?}"))
            } else {
                let numbered = (1..=count).position(|level| Some(level as f64) == number);
                (find(&levels, text).or(numbered), format!("a level from 1 to {count}, or one of {levels:?}"))
            }
        }
    };
    match found {
        Some(index) => Ok(Some(index)),
        None => refuse(id, format!("is labelled {text:?}, but must be {expected}")),
    }
}

/// The index of the name that equals `text`. Failing that, the index of the only name that equals `text` in
/// another case or as a number.
fn find(names: &[String], text: &str) -> Option<usize> {
    let number = |text: &str| text.trim().parse::<f64>().ok();
    let is_alike = |name: &str| {
        name.trim().to_lowercase() == text.to_lowercase()
            || number(name).is_some_and(|own| Some(own) == number(text))
    };
    let mut alike = (0..names.len()).filter(|&index| is_alike(&names[index]));
    let exact = names.iter().position(|name| name.trim() == text);
    exact.or(alike.next().filter(|_| alike.next().is_none()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_that_are_numbers_are_not_counted_too() {
        let read = |levels: [&str; 3]| outcome("q", &Question::score("How?", levels), &3.into()).ok();
        assert_eq!([read(["low", "fair", "high"]), read(["0", "1", "2"])], [Some(Some(2)), None]);
    }

    #[test]
    fn a_number_names_the_same_level_however_it_is_written() {
        let levels = ["3", "2", "1"].map(String::from);
        assert_eq!(
            ["1", "1.0", "3.00", "4"].map(|label| find(&levels, label)),
            [Some(2), Some(2), Some(0), None]
        );
    }
}
