//! Converts llama.cpp's GBNF to Lark.

mod parser;
mod terminals;

use llguidance::toktrie::TokTrie;
use serde_json::Value;

pub(super) use self::parser::is_gbnf;
use self::terminals::CharSet;
use super::limits;
use crate::Error;

/// The alternatives of a named rule or of a group. A rule that is not defined yet has none.
type Rule = Vec<Vec<Item>>;

enum Item {
    Text(String),
    /// One character, as a regular expression and as a set.
    Class(String, CharSet),
    /// A set of token ids, in Lark's syntax.
    Tokens(String),
    /// The rule with this index.
    Rule(usize, Repeat),
}

#[derive(Clone, Copy, PartialEq)]
struct Repeat {
    least: u32,
    most: Option<u32>,
}

impl Repeat {
    const ONCE: Self = Self { least: 1, most: Some(1) };

    fn to_lark(self) -> String {
        match (self.least, self.most) {
            (1, Some(1)) => String::new(),
            (0, None) => "*".to_owned(),
            (1, None) => "+".to_owned(),
            (0, Some(1)) => "?".to_owned(),
            (least, None) => format!("{{{least},}}"),
            (least, Some(most)) => format!("{{{least},{most}}}"),
        }
    }
}

/// The Lark grammar that allows the same texts as `source`. Token names are looked up in `vocabulary`.
pub(super) fn to_lark(source: &str, vocabulary: &TokTrie) -> Result<String, Error> {
    let (rules, root) = parser::parse(source, vocabulary)?;
    limits::check_rule_count(rules.len())?;
    let is_terminal = terminals::choose(&rules, root);
    let name = |index: usize, as_terminal: bool| {
        format!("{}_{index}", if as_terminal { "TERMINAL" } else { "rule" })
    };

    let mut lark = format!("start: {}\n", name(root, is_terminal[root]));
    // A rule may be needed in both forms, because everything within a terminal must be a terminal too.
    let mut is_written = vec![[false; 2]; rules.len()];
    let mut pending = vec![(root, is_terminal[root])];
    while let Some((index, as_terminal)) = pending.pop() {
        if std::mem::replace(&mut is_written[index][usize::from(as_terminal)], true) {
            continue;
        }
        let mut alternatives = Vec::new();
        for sequence in &rules[index] {
            let mut words = Vec::new();
            for item in sequence {
                match item {
                    Item::Text(text) if text.is_empty() => {}
                    Item::Text(text) if as_terminal => words.push(quote(text)),
                    Item::Text(text) => {
                        words.extend(text.chars().map(|character| quote(&character.to_string())))
                    }
                    Item::Class(class, _) => words.push(format!("/{class}/")),
                    Item::Tokens(tokens) => words.push(tokens.clone()),
                    Item::Rule(inner, repeat) => {
                        let as_terminal = as_terminal || is_terminal[*inner];
                        pending.push((*inner, as_terminal));
                        words.push(name(*inner, as_terminal) + &repeat.to_lark());
                    }
                }
            }
            alternatives.push(if words.is_empty() { quote("") } else { words.join(" ") });
        }
        lark += &format!("{}: {}\n", name(index, as_terminal), alternatives.join(" | "));
    }
    Ok(lark)
}

fn quote(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}
