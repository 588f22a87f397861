//! Builds a Lark grammar for one tokenizer. Most methods return an expression to use in a rule.

use serde_json::Value;
use weftline_sampling::Grammar;
use weftline_tokenize::Tokenizer;

use super::Tool;
use crate::{Error, Result};

const ANY_TEXT: &str = "/(?s:.*)/";
/// The largest grammar. Each argument that has a `$ref` carries a copy of the definitions, so a grammar can be
/// much larger than its request.
const MAX_BYTES: usize = 2 << 20;

pub(crate) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    definitions: Vec<String>,
    parts: Vec<Grammar>,
    /// The size of the definitions and schemas so far.
    bytes: usize,
    /// Whether a schema of a tool that is not strict has been left out for its size.
    is_crowded: bool,
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, definitions: Vec::new(), parts: Vec::new(), bytes: 0, is_crowded: false }
    }

    /// Matches exactly `text`. Special tokens in it are matched by id, as they would be in a prompt.
    pub fn literal(&self, text: &str) -> String {
        let mut pieces = Vec::new();
        let mut from = 0;
        for special_token in self.tokenizer.find_special_tokens(text) {
            if let Some(id) = self.tokenizer.special_token_id(&text[special_token.clone()]) {
                if from < special_token.start {
                    pieces.push(quote(&text[from..special_token.start]));
                }
                pieces.push(format!("<[{id}]>"));
                from = special_token.end;
            }
        }
        if from < text.len() || pieces.is_empty() {
            pieces.push(quote(&text[from..]));
        }
        pieces.join(" ")
    }

    /// Matches any text that does not contain `word`.
    pub fn text_without(&mut self, word: &str) -> String {
        self.define("TEXT", "", &format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", quote(word)))
    }

    /// Matches any text up to and including the first `end`.
    pub fn until(&mut self, end: &str) -> String {
        match self.tokenizer.find_special_tokens(end).first() {
            Some(special_token) if special_token.start == 0 => {
                format!("{} {}", self.text_without(&end[special_token.clone()]), self.literal(end))
            }
            special_token => {
                let (plain, rest) =
                    end.split_at(special_token.map_or(end.len(), |special_token| special_token.start));
                let text = self.define("until", "[lazy]", &format!("{ANY_TEXT} {}", quote(plain)));
                format!("{text} {}", self.literal(rest))
            }
        }
    }

    /// Matches what another grammar matches.
    pub fn part(&mut self, grammar: Grammar) -> String {
        self.parts.push(grammar);
        format!("@part_{}", self.parts.len() - 1)
    }

    /// Matches JSON that follows `schema`, for the arguments of `tool`.
    pub fn json(&mut self, tool: &Tool, schema: Value) -> String {
        self.bytes += schema.to_string().len();
        self.part(Grammar::Arguments { tool: tool.name().to_owned(), schema, is_strict: tool.is_strict() })
    }

    /// Whether to enforce a schema of `tool`, whose length in bytes `size` computes. A tool that is not strict
    /// gives way once the grammar is half full, so that it does not fail the request.
    pub fn has_room(&mut self, tool: &Tool, size: impl FnOnce() -> usize) -> bool {
        if tool.is_strict() {
            return true;
        }
        self.is_crowded = self.is_crowded || self.bytes + size() > MAX_BYTES / 2;
        !self.is_crowded
    }

    /// Returns an error if the grammar has grown past its size limit.
    pub fn check_size(&self) -> Result<()> {
        if self.bytes <= MAX_BYTES {
            return Ok(());
        }
        Err(Error::Request(format!(
            "the grammar of the `tools` is over {MAX_BYTES} bytes; offer fewer or simpler ones"
        )))
    }

    /// Defines a rule for `expression` and returns its name, so that it can be reused without a copy.
    pub fn rule(&mut self, expression: &str) -> String {
        self.define("rule", "", expression)
    }

    fn define(&mut self, kind: &str, options: &str, expression: &str) -> String {
        let name = format!("{kind}_{}", self.definitions.len());
        self.bytes += expression.len();
        self.definitions.push(format!("{name}{options}: {expression}\n"));
        name
    }

    pub fn finish(self, start: &str) -> Grammar {
        Grammar::Composed(format!("start: {start}\n{}", self.definitions.concat()), self.parts)
    }
}

fn quote(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}
