//! From what a request continues to tokens, and to the means of constraining and reading its reply.

use weftline_chat::ReplyParser;
use weftline_sampling::Matcher;

use crate::{Conversation, Grammar, Markers, Model, Prompt, Result};

#[derive(Debug)]
pub(crate) enum Input {
    Chat(Conversation),
    Text(String),
    Ids(Prompt),
    /// The work is done, as when several replies share it.
    Resolved(Box<Resolved>),
}

#[derive(Clone, Debug)]
pub(crate) struct Resolved {
    pub prompt: Prompt,
    pub dropped_messages: usize,
    pub parser: ReplyParser,
    /// Control tokens that the parser must see.
    pub delimiters: Vec<u32>,
    pub matcher: Option<Matcher>,
}

impl Input {
    /// `answer` is what the text of the reply must follow.
    pub fn resolve(self, model: &Model, answer: Option<Grammar>) -> Result<Resolved> {
        let tokenizer = model.tokenizer();
        let compile = |grammar: Option<Grammar>| grammar.map(|grammar| model.compile(&grammar)).transpose();
        let prompt = match self {
            Self::Resolved(resolved) => return Ok(*resolved),
            Self::Chat(conversation) => {
                let (prompt, turn, dropped_messages) = conversation.prompt(model, answer.clone())?;
                // An answer that nothing can begin would go unnoticed behind the reasoning.
                if answer != turn.grammar {
                    compile(answer)?;
                }
                let (parser, delimiters, matcher) = (turn.parser, turn.delimiters, compile(turn.grammar)?);
                return Ok(Resolved { prompt, dropped_messages, parser, delimiters, matcher });
            }
            Self::Text(text) => {
                tokenizer.with_bos(tokenizer.encode_with(&text, Markers::Anywhere).ids).into()
            }
            Self::Ids(prompt) => prompt,
        };
        let (parser, matcher) = (ReplyParser::default(), compile(answer)?);
        Ok(Resolved { prompt, dropped_messages: 0, parser, delimiters: Vec::new(), matcher })
    }
}
